"""`engine build`: recipe resolution, stage execution, zip assembly and verification."""
