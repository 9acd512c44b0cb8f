"""The memory that the whole run uses: supervisor, trainer and workers."""

from tfa_ext.console import format_bytes
from tfa_ext.errors import ConfigError
from tfa_ext.supervision import status
from tfa_ext.supervision.memory import limits
from tfa_ext.supervision.process import tree


def tree_rss() -> int:
    """Returns the resident bytes of all the run's processes. Takes about a millisecond."""
    return tree.total_rss(_measure_run())


def peak_tree_rss() -> int:
    """Returns the most that the run has had resident.

    This adds up each process's high-water mark, so it catches spikes between samples, and errs
    upwards when processes peak at different times.
    """
    _measure_run()
    return status.slots[status.PEAK_BYTES]


def record_peak(run: status.Board, usages: dict[int, tree.Usage]) -> None:
    """Keeps the high-water marks of `usages` on the board, where they outlast the processes."""
    peak = sum(usage.peak for usage in usages.values())
    if peak > run.slots[status.PEAK_BYTES]:
        run.slots[status.PEAK_BYTES] = peak


def require_memory(nbytes: int, what: str, fix: str, *settings: str) -> None:
    """Raises ConfigError if `nbytes` more would not fit under the limit in force.

    Args:
        nbytes: the size of the allocation to come.
        what: what it is for, as the subject of a sentence: "The rollout".
        fix: a sentence that says what to change.
        *settings: the gin names at fault.
    """
    used = tree_rss()
    limit = limits.memory_limit(status.current.limit_gb, own_bytes=used)
    if used + nbytes > limit.usable:
        left = format_bytes(max(0, limit.usable - used))
        raise ConfigError(
            f"{what} would take {format_bytes(nbytes)} of memory, but only {left} is left under "
            f"the limit of {limit}. {fix}",
            *settings,
        )


def _measure_run() -> dict[int, tree.Usage]:
    usages = tree.measure(tree.family(status.current.run_pid))
    record_peak(status.current, usages)
    return usages
