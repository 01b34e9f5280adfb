"""Turns logits into a Reply: options, sampling, constraints and detokenizing."""
