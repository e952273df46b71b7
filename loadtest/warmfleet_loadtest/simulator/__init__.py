"""A deterministic discrete-event simulation of routing policies over simulated engines."""
