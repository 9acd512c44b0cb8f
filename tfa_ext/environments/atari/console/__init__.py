"""An Atari 2600 in Numba that equals ALE. Start at `batch`, or at `vector_env` for Gymnasium."""
