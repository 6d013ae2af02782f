"""PointPillars training that matches OpenPCDet's, on synthetic datasets only."""
