"""`train`: one whole fine-tune, with checkpoints and an export."""
