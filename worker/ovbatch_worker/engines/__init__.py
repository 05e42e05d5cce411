"""The engines. Each takes tasks made of token ids, behind the same three calls: add, step and cancel."""
