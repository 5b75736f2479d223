"""From the files that users have to sequences of tokens."""
