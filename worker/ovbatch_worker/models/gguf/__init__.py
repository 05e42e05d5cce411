"""Unpacks a GGUF file into the configuration, tokenizer and safetensors that the builders take."""
