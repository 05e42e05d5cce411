"""The job store. Every change of state is a named operation in this package, and one transaction."""
