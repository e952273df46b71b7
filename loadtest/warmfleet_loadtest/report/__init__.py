"""Turns finished runs into checks, tables and files."""
