"""Alignment of synthetic frames to a real site. docs/realism.md describes the method.

A return is a point other than a null return, which lies at (0, 0, 0). A voxel's mass is its number of returns
per frame, or its fraction of all returns.
"""
