"""Gymnasium and ALE as batched PyEnvironments, with preprocessing."""
