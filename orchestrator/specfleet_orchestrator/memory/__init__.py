"""Memory of earlier answers, which guesses that a new one will go on as they did."""
