"""Bulk jobs: every row exactly once, whatever happens in between."""
