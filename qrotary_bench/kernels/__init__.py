"""Kernels that know nothing of models: Numba under `cpu`, and Triton under `gpu`."""
