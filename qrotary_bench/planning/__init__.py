"""Predicting a run's memory from the model's config, and choosing settings that fit a budget."""
