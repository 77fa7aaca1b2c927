"""The paged KV cache, the prefix cache, and each request's sequence in them."""
