"""Memory limits, deadlines and signals. Imports no TensorFlow."""
