"""Embeds pictures and texts, and finds them again in an index."""
