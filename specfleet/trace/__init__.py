"""Reads a trace file, with no collector."""
