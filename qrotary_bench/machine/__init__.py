"""The machine that a run is on: devices, precision, the clock, ranks, host memory and disk."""
