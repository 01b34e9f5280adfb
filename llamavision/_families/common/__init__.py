"""The Family record, and the parts that families' records are made of."""
