"""The lowering of each ATen operator, by family."""
