"""One package for each API. Its `routes(service)` are added in `app.py`."""
