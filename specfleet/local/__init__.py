"""Runs roles, or a whole fleet with its Redis, as processes on this machine."""
