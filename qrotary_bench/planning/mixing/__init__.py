"""`mix`: a format for each matrix, within a budget of bytes."""
