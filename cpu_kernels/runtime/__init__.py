"""Starts native kernels from Python, on torch's threads."""
