"""What `doctor` and `check` find out."""
