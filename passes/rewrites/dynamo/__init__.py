"""Rewrites of Dynamo's graph: the user's own calls, before autograd."""
