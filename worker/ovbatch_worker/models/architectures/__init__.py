"""Builds OpenVINO graphs straight from safetensors, one module for each family of models."""
