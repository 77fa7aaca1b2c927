"""The backend for GPUs: paged attention and graph tiers. Its logic runs on a CPU too."""
