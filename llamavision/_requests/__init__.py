"""The one path of a request, and the objects that callers hold."""
