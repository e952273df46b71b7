"""`warmfleet profile`: measures one vLLM replica, and fits an engine profile to it."""
