"""Measurements that `specfleet bench` does not make. Run each with `python -m`."""
