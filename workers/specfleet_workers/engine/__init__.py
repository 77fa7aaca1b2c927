"""Runs a model over many sequences and trees at once. Only this package knows the device."""
