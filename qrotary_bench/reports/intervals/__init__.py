"""95% intervals, one file for each kind. `docs/measuring.md` has the reasoning."""
