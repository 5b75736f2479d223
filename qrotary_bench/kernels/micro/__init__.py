"""Microscaling: small floats that share a one-byte scale in each short block of a row."""
