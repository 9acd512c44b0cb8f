"""Batched tree search in TensorFlow. It knows no agent and no network."""
