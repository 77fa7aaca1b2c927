"""Holds a worker's jobs (`table`), plans the next pass (`plan`) and runs it (`runner`)."""
