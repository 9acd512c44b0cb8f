"""How far a run's schedules have come."""

from tfa_ext.run_folder.checkpoints import Counters


class Pace:
    """Takes the schedules from where they stand to their end, over the steps that are left.

    With one budget throughout, `progress` is the share of it that is spent, and `annealing` the
    rest. A rate that has reached zero would learn nothing more, so under a raised budget
    `annealing` then starts from that budget's unspent share.
    """

    def __init__(self, counters: Counters, budget: int) -> None:
        self._counters, self._budget, self._first_steps = counters, budget, counters.env_steps
        self._first_progress = counters.progress
        self._first_annealing = counters.annealing or 1.0 - counters.env_steps / budget

    @property
    def progress(self) -> float:
        """From 0 to 1. It never falls."""
        return 1.0 - (1.0 - self._first_progress) * self._share_left

    @property
    def annealing(self) -> float:
        """The factor on an annealed learning rate."""
        return self._first_annealing * self._share_left

    def note(self) -> None:
        """Call it when steps have been counted, so that a checkpoint has both numbers."""
        self._counters.progress, self._counters.annealing = self.progress, self.annealing

    @property
    def _share_left(self) -> float:
        left = max(0, self._budget - self._counters.env_steps)
        return left / (self._budget - self._first_steps)
