"""An OpenAI-compatible HTTP server that is a stateless client of the Redis protocol."""
