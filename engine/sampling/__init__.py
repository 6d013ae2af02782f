"""Repeat-factor sampling: how often training draws each frame."""
