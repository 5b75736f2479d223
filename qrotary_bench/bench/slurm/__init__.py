"""`compare --slurm`: the runs of a comparison as Slurm jobs, through submitit."""
