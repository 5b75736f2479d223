"""A custom task: the user's model, batches and loss, given to `compare` as a function."""
