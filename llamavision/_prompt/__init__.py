"""Turns messages into a Prompt: chat templates, special tokens and image tiles."""
