"""Reads images, videos and cameras into pixels. It knows no model."""
