"""Prints a plan as Triton source."""
