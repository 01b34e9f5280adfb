"""Reads numbers, dates and times as people print them. What is in doubt is refused, and never guessed."""
