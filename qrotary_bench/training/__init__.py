"""Training runs, for any method and any task. Start with `run`, which builds one, and `loop`."""
