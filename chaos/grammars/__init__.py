"""A fuzzer for constraints. Run it as `python -m chaos.grammars`."""
