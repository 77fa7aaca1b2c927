"""Structured output: constraints, and the matchers that are compiled from them."""
