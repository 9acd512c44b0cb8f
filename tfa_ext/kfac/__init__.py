"""The K-FAC optimiser. Knows nothing of reinforcement learning."""
