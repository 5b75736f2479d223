"""Backends (the quantization formats of frozen matrices), and the engines that run them."""
