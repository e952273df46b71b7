"""The request path, shared by both transports. Start at `handler.py`."""
