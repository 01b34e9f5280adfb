"""Finds, downloads, checks and converts model files."""
