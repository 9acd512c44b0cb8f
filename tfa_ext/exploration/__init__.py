"""Intrinsic rewards: the count, RND, the bonuses that are built from them, and their runner."""
