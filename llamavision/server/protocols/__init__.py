"""One module for each API. Its `routes(service)` are added in `app.py`."""
