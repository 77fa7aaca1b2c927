"""The page at the gateway's root: a chat that shows where each token came from."""
