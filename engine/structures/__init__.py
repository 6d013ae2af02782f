"""Data types that several layers share."""
