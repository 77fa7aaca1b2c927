"""Drivers that hold a fleet of real processes to its promises. They run from a checkout."""
