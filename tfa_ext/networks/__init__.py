"""Encoders, heads and action distributions. Knows nothing of the loop."""
