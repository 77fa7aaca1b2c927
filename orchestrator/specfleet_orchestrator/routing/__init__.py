"""Which worker serves a request, and the jobs and replies between the two."""
