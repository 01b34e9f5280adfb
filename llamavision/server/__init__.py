"""An OpenAI-compatible server, as an ASGI app."""

try:
    from llamavision.server.app import create_app
except ModuleNotFoundError as error:
    if (error.name or "llamavision").startswith("llamavision"):
        raise
    raise ModuleNotFoundError(
        f'The server needs {error.name}: pip install "llamavision[server]"', name=error.name
    ) from error

__all__ = ["create_app"]
