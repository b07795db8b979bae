"""Chooses the loops, vectors and threads of a nest."""
