"""Pools, recordings and replays: what compiled programs and `graphed` share."""
