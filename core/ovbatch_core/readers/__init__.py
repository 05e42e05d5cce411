"""Users' files, read into a stream of records."""
