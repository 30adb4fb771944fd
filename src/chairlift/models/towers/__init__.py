"""Vision towers. Every module here but `blocks` and `vision` registers one or more."""
