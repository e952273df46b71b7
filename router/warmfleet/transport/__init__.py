"""The two ways in which requests arrive: an HTTP proxy, and Envoy's ext_proc protocol."""
