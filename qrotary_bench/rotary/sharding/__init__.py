"""A rotation whose matrices are sharded over the ranks. Start reading at `model.py`."""
