"""The `vendor` engine: each format on its own library's kernels."""
