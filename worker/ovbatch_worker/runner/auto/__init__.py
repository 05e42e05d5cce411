"""`--precision auto`: drafts in the fastest arithmetic, and float32 for the rows whose decision is close."""
