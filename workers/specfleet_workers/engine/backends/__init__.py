"""The ways to run a pass: our C kernels, torch's operations, and CUDA."""
