"""Turns a run's record into figures, tables, JSON and a plot."""
