"""Converts checkpoints to GGUF, and quantises them."""
