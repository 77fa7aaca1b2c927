"""Rewrites a JSON schema into one that llguidance enforces exactly."""
