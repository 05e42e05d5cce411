"""The engine for plain generation, on openvino-genai's continuous batching pipeline."""
