"""Streams the requests of a trace or a dataset, for `loadtest`, `simulate` and `doctor`."""
