"""Quantises a dense model as it is loaded, to the same codes on every machine."""
