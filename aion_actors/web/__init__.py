"""The HTTP API and the dashboard, as an ASGI app. They need the ``web`` extra."""

try:
    from aion_actors.web.app import create_app
    from aion_actors.web.server import HttpServer
except ModuleNotFoundError as error:
    if (error.name or "aion_actors").startswith("aion_actors"):
        raise
    raise ModuleNotFoundError(
        "the HTTP API and the dashboard need the web extra: pip install 'aion-actors[web]'",
        name=error.name,
    ) from None

__all__ = ["HttpServer", "create_app"]
