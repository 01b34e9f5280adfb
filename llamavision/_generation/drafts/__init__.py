"""Guesses the next tokens of an answer, for the model to check in one pass."""
