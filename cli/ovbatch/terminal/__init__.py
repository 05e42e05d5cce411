"""What is printed for people: progress, summaries and tables."""
