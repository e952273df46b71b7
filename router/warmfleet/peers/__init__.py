"""The registry of the other workers and routers that serve the same fleet."""
