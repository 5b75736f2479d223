"""One training run and its loop, for any method and any task."""
