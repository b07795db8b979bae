"""Compiles, launches and times Triton kernels."""
