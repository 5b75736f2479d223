"""What the FP8 formats share: casts, scale rules, amax windows and GPU engines."""
