"""What each matrix's rounding does, seen from inside the stock model."""
