"""What is trained: a model, its batches and its loss. `base` has the interface."""
