"""Plots and the 3D viewer for frames and their boxes."""
