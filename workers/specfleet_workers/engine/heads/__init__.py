"""The kinds of drafting head."""
