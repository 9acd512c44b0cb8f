"""Fixed-length collection and uint8 storage."""
