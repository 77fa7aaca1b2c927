"""Finds a GGUF model, and reads all of it but the weights: its config, tokenizer and tensors."""
