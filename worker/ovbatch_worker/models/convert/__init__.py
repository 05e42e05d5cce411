"""Turns a model's published files into a folder that the engines load."""
