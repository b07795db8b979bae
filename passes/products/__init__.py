"""Keeps large matrix products out of memory, by running all that reads them a block at a time."""
