"""Executes PTX: `parse` reads it, `dataflow` analyses it, `lower` encodes it, and `machine` runs it in C."""
