"""Evaluation of a class on a labelled split: error sources, corrections and confidence intervals."""
