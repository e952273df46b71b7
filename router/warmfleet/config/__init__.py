"""The config file's schema and parser."""
