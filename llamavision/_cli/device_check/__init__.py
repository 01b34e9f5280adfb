"""`doctor --check`: runs a tiny generated model on every device, and compares each with the CPU."""
