"""Labelled datasets: input layouts, imports, splits and exports."""
