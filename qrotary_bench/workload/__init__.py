"""What a run works on: models and data."""
