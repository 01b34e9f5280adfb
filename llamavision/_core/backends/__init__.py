"""Finds and loads ggml's backends, and chooses a device."""
