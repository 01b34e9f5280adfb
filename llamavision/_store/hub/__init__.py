"""Finds models by name, on the hub or in a folder."""
