"""The portable backend, in torch's own operations."""
