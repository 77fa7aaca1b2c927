"""A conversation in the terminal, or through a pipe."""
