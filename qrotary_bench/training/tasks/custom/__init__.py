"""The user's own model, batches and loss, given to `compare` as a function."""
