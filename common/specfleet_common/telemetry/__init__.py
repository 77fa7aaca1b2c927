"""Logs, traces, the metrics endpoint and the live view."""
