"""The serve command, the router's wiring, worker processes and the admin server."""
