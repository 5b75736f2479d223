"""Files of tensors: checkpoints to read, adapters beside them, and trees to save."""
