"""Tuned code: Numba for a CPU, and Triton under `gpu`. It knows nothing of models."""
