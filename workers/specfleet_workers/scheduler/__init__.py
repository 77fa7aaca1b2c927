"""Decides which jobs share the next pass, and runs it."""
