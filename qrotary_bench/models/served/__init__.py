"""Trained weights as an inference server holds them: quantized once, and in a folder it loads."""
