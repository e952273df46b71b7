"""The replicas: discovery, health, scraping and KV events."""
