"""The endpoint picker: Envoy holds the connections, and sends every byte over ext_proc."""
