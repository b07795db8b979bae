"""Rewrites of the forward and the backward as one graph, and its partition."""
