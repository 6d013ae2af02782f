"""Search over a class's stages on one split, with confirmation on another."""
