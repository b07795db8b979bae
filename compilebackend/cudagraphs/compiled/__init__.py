"""Cuts a scheduled graph into the parts that CUDA graphs can hold."""
