"""The decoders: what a pass computes."""
