"""The supervisor, the trainer and their children."""
