"""Grows token trees from a drafter's guesses, lookup and forced text. Needs no model."""
