"""Limits on memory and CPUs, what the run uses, and the guard that compares them."""
