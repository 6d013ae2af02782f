"""Box and point geometry, implemented once against the array API for NumPy and CUDA.

A box is a row of x, y, z (its centre), length, width and height in metres, and yaw in radians. A cloud of
shape (N, 3+) has x, y, z in metres and optional further columns.
"""
