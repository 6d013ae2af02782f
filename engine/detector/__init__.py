"""PointPillars in plain PyTorch, interchangeable with OpenPCDet's."""
