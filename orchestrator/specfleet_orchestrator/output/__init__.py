"""From tokens to text and tool calls."""
