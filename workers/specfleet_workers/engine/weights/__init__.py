"""Reads a checkpoint's weights, and packs them for a backend."""
