"""Many runs from one command. Loads no TensorFlow."""
