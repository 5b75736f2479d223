"""What the numbers support: the choice of a row, its wording, and the caveats."""
