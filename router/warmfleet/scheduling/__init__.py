"""Decides which replica takes each request, and when. No I/O or clock: callers pass `now`."""
