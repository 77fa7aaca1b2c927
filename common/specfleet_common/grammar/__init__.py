"""Structured output: constraints, the matchers compiled from them, and jump-forward."""
