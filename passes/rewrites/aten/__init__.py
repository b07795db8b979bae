"""Rewrites and marks of each graph of ATen operators, just before lowering."""
