"""The real scheduler with no model: equal-cost tables, traces and capacity plans."""
