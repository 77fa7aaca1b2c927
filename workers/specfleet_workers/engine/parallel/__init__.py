"""One target on several cards: tensor parallelism."""
