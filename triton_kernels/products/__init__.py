"""Turns products, and the chains of work around wide ones, into tiles."""
