"""The scores of the challenge server, computed locally."""
