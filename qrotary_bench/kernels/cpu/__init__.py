"""Numba kernels, and the matmuls that the `fused` engine builds from them."""
