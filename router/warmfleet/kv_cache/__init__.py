"""The prefix cache index, and a model of each replica's KV cache. No I/O or clock."""
