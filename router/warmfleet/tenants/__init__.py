"""Multi-tenancy: authentication, cache salts, instructions, rate limits and the media URL guard."""
