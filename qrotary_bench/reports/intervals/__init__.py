"""95% intervals, one file for each kind. `docs/verdicts.md` has the reasoning."""
