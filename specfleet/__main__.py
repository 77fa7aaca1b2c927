"""`python -m specfleet`."""

from specfleet.cli import main

main()
