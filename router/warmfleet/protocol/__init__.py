"""The wire formats of the OpenAI and Anthropic APIs, with a module for each API. No I/O."""
