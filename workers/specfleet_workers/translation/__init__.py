"""Lets a model draft for a target with another vocabulary."""
