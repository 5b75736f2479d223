"""Triton kernels. Their tensors are contiguous, and Triton is imported with them."""
