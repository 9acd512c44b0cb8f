"""Runs an update in chunks, over devices and machines."""
