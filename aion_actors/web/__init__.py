"""The HTTP API and the dashboard, as an ASGI app. They need the ``web`` extra."""
