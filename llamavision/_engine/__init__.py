"""Runs jobs on one thread in shared batches. It knows tokens and tiles, and nothing of text or pictures."""
