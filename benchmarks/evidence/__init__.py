"""The parts of learning.py and tuning.py."""
