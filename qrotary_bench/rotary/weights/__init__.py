"""One matrix between active and frozen: its matmul, master weights, gradient and calibration."""
