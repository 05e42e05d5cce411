"""The prefix cache engine, for all that needs the logits: scores, logprobs, penalties and JSON schemas."""
