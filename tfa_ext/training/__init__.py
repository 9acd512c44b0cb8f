"""The one loop, with evaluation, checkpoints and the run folder."""
