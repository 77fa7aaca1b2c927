"""From a request to its prompt tokens, grammar and sampling settings."""
