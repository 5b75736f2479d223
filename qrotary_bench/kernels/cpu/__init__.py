"""Numba kernels, and the products that the `fused` engine builds from them."""
