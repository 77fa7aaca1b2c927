"""Reads a trace file, with no collector, and explains a profile."""
