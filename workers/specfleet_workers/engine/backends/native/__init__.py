"""CPU kernels in C, compiled for the machine that they run on."""
