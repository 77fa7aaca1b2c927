"""Drafting heads, as their configs describe them."""
