"""The front door: the command line and the local launcher."""

__version__ = "0.1.0"
