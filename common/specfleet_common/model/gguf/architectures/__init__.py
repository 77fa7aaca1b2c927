"""For each architecture of GGUF: its config, its tensors, and what the converter changed."""
