"""Tool calls: reading definitions, and following calls as a model writes them."""
