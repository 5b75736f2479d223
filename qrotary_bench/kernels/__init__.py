"""Tuned CPU code. It knows nothing of models."""
