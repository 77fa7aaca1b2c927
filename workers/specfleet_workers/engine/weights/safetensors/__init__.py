"""Reads safetensors checkpoints in GPTQ, AWQ, compressed-tensors and FP8."""
