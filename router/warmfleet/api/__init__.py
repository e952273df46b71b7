"""What the router and the operator share: the /status schema, Pod labels and replica states."""
