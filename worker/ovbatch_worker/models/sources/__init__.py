"""Where a model's files come from: a folder, or Hugging Face."""
