"""Padding-free batches: a batch's rows go through the model end to end, as one sequence."""
