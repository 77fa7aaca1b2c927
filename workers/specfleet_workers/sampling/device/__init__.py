"""Sampling on a GPU, in a few Triton kernels that read every setting from one array."""
