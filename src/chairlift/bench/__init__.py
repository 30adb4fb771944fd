"""Measuring a real engine."""
