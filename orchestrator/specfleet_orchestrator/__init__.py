"""The orchestrator: takes requests from Redis, runs their rounds and writes their results."""
