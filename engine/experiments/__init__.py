"""Analysis, tuning and planning of uploads."""
