"""Talking to Redis: the connection, streams, scripts, inboxes and the registry of members."""

MIN_REDIS_VERSION = 7
