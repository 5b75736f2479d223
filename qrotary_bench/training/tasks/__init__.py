"""What is trained, one file each: the model, its batches and its loss. `registry` lists them."""
