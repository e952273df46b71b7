"""A simulated vLLM replica.

`profile`, `blocks` and `scheduler` are the model: no I/O, and time is passed in, so the simulator
runs them in virtual time. The other modules implement vLLM's HTTP API and KV events.
"""
