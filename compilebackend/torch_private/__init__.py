"""Every private name of torch and Triton that cb uses, and every patch of them, each with its reason.

No other package names one. `tests/torch_private` has a test for each, which says what a new release changed.
"""
