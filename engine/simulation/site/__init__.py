"""The model of a recording site: its rig, and smoothed statistics of its traffic."""
