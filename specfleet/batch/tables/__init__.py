"""Tables in a batch: CSV, TSV and xlsx in, and the same rows out with their answers."""
