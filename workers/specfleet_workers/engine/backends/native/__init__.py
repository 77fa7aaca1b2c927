"""The backend in C, compiled for the CPU that it runs on."""
