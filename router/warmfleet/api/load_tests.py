"""What the router and the load tester agree on."""

LOAD_TEST_SALT_PREFIX = "warmfleet-loadtest-"
"""Starts the `cache_salt` with which a run of real text gets a cold cache."""
