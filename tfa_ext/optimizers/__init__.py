"""The one way to take a gradient step, and the first-order optimisers."""
