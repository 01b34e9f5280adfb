"""What `llamavision parse` writes."""
