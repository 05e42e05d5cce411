"""Models by name: from a Hugging Face id or a folder to files that the engines load."""
