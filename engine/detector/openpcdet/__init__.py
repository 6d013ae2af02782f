"""OpenPCDet interoperability: config defaults for export, result files, and the pcdet back end."""
