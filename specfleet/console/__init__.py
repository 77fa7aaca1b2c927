"""What the commands share of a terminal: users' files, tables, plots and a fleet's status."""
