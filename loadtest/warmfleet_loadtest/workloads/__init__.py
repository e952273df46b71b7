"""What to send and when: traces and built-in scenarios, as token lengths and shared prefixes."""
