"""Responses that outlive their call, in Redis, where any gateway finds them."""
