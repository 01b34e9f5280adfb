"""Families that take the general path, with a limit."""

from llamavision._families.common.family import Family

FAMILIES = [
    Family("hunyuanvl", numbers_images=True),
    Family("deepseek4v", unsupported="its image embeddings depend on their place in the prompt"),
]
