"""The life of a job outside the worker: ingest, status, export and clean-up."""
