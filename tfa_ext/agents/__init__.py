"""The four agents, and what a run needs to train them."""
