"""One request from start to end: planned as tasks, run on the engines, and assembled into a result."""
