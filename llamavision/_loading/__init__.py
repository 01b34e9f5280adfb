"""Loads a model: where it runs, and whether it fits."""
