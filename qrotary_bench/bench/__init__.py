"""The benchmark behind `compare`: it plans the runs, and measures each in a worker process."""
