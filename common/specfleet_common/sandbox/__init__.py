"""Runs work that cannot be trusted to end, in child processes with limits on time and memory."""
