"""`compare`: one fresh process per run, and what it measures."""
