"""Finds, downloads, converts and quantises model files."""
