"""Merges a PEFT adapter into a dense model as it loads."""
