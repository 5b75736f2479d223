"""One matrix between active and frozen: the frozen op, masters and calibration."""
