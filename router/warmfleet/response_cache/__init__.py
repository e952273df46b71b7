"""The response cache (exact and semantic), and the model cascade's rules."""
