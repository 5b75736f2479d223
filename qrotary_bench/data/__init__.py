"""Reading a user's data files, and turning their rows into token sequences and batches."""
