"""Acting: policies on NumPy time steps, and the collection and uint8 storage of rollouts."""
