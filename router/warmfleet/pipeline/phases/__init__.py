"""A module for each phase of a request. `handler.py` calls them in order."""
