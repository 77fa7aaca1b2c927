"""The grammar of a reply that may hold tool calls, in each format."""
