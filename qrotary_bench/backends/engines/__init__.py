"""The code that executes a format, one engine to a file. `order.py` lists them."""
