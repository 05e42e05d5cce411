"""The values that every stage shares: requests, results, rows, jobs and workers. They do no I/O."""
