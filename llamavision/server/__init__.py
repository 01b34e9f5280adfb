"""A server for OpenAI's and Ollama's APIs, as an ASGI app."""

from llamavision._extras import extra_advice

try:
    from llamavision.server.app import create_app
    from llamavision.server.models import Models
except ModuleNotFoundError as error:
    if (error.name or "llamavision").startswith("llamavision"):
        raise
    raise ModuleNotFoundError(
        f"The server needs {error.name}. {extra_advice('server')}", name=error.name
    ) from error

__all__ = ["Models", "create_app"]
