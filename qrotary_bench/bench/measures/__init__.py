"""What a worker measures beside its training, one file each."""
