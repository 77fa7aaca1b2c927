"""Grows a tree on the device, level by level, and waits for it once."""
