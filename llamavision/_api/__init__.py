"""The objects that callers hold, and the tasks that are built on generation."""
