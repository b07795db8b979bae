"""Prints a plan as LLVM text."""
