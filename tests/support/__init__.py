"""Fixtures and helpers shared by several test directories."""
