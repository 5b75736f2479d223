"""A backend for each matrix, `{glob: backend}`. Nothing in this folder imports torch."""
