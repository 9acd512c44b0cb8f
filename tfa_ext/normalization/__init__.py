"""Streaming moments."""
