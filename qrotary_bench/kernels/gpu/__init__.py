"""Triton kernels, which take contiguous tensors. Importing any of these modules imports Triton."""
