"""Chooses the blocks and warps of a kernel."""
