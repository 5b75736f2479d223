"""Finding the blocks, deciding what is packed, and refusing what cannot rotate."""
