"""Families with the default processing, and one restriction each."""

from llamavision._families.common.family import Family

FAMILIES = [
    Family("hunyuanvl", numbers_images=True),
    Family("deepseek4v", unsupported="its image embeddings depend on their place in the prompt"),
]
