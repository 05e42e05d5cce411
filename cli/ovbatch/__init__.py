"""Batch inference on OpenVINO."""
