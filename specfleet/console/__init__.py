"""What the commands share of a terminal: input files, tables and plots."""
