"""What the FP8 formats share: casts, scale rules and amax windows."""
