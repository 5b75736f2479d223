"""Predicting memory from a config, and choosing what fits."""
