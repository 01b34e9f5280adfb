"""Starts and runs requests, and defines the objects that callers hold meanwhile, such as streams."""
