"""The sampling kernels, which follow `logits.py`. All that they are told is in `table.py`'s array.

A program works on one row, or on a fixed chunk of one, so no row depends on its neighbours. It
branches on the row's settings, so none pays for what another has asked for.
"""
