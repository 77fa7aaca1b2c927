"""A worker's metrics and spans."""
