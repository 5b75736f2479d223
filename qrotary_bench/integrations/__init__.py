"""Rotation under other libraries: Hugging Face's Trainer, and torch.distributed."""
