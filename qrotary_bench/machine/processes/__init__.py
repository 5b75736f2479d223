"""The processes that torchrun started."""
