"""The child process that leases shards and direct requests, runs them, and commits their results."""
