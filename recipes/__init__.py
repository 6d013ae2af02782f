"""The shipped recipes, their typed schema and their loader."""
