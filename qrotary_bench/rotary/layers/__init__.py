"""The modules that stand in for stock ones while a model rotates."""
