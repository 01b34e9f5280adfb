"""Reads and checks GGUF files, wherever they came from."""
