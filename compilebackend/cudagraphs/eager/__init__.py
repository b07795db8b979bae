"""`graphed`: CUDA graphs around eager code."""
