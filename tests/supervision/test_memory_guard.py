"""The memory guard against scripted usage, and the measures against real allocations."""

import subprocess
import sys

import pytest

from tfa_ext.errors import ConfigError
from tfa_ext.supervision import status
from tfa_ext.supervision.memory import limits, usage
from tfa_ext.supervision.memory.guard import MemoryGuard
from tfa_ext.supervision.process import tree

MIB = 2**20
LIMIT = limits.MemoryLimit(4096 * MIB, limits.LIMIT_SETTING)


@pytest.fixture
def follow(run_board, clock, monkeypatch):
    """Plays a worker's usage, in MiB by the second, beside a trainer of 500 MiB."""

    def play(worker_mib, seconds, planned_mib, *, until_stop=True):
        run_board.slots[status.PLANNED_BYTES] = planned_mib * MIB
        usages, warnings = {1: tree.Usage(500 * MIB, 0)}, []
        monkeypatch.setattr(tree, "family", lambda _: [1, 2])
        monkeypatch.setattr(tree, "measure", lambda _: usages)
        monkeypatch.setattr(limits, "memory_limit", lambda *_, **__: LIMIT)
        guard = MemoryGuard(run_board, warnings.append)
        for tick in range(4 * seconds):
            clock(0.25)
            usages[2] = tree.Usage(int(worker_mib(tick / 4) * MIB), 0)
            if failure := guard.check():
                return [*warnings, failure], tree.total_rss(usages)
            if until_stop and run_board.slots[status.STOP]:
                break
        return warnings, tree.total_rss(usages)

    return play


def test_a_fast_climb_to_the_largest_plan_that_fits_is_left_alone(follow, run_board):
    planned = LIMIT.usable // MIB
    warnings, _ = follow(lambda t: min(200 * t, planned - 500), 100, planned)
    assert not warnings
    assert not run_board.slots[status.STOP]


def test_a_sawtooth_and_a_step_are_not_growth(follow):
    warnings, _ = follow(lambda t: 20 * (t % 3) + (300 if t > 100 else 0), 600, planned_mib=100)
    assert not warnings


def test_without_a_plan_a_brief_climb_is_no_leak_but_a_long_one_is(follow, run_board):
    run_board.slots[status.UNDER_WAY] = 1
    assert not follow(lambda t: 25 * min(t, 25), 100, planned_mib=0)[0]
    assert "growing steadily" in follow(lambda t: 5 * t, 100, planned_mib=0)[0][0]


def test_a_slow_leak_under_noise_is_named_once(follow):
    warnings, _ = follow(lambda t: 0.05 * t + 100 * (int(t) % 2), 900, planned_mib=100)
    assert len(warnings) == 1
    assert "a worker (pid 2) grows by 51.2 KiB/s" in warnings[0]


@pytest.mark.parametrize("mib_per_sec", [20, 100, 500])
def test_a_leak_is_stopped_with_time_to_save(follow, run_board, mib_per_sec):
    _, used = follow(lambda t: mib_per_sec * t, 300, planned_mib=600)
    assert run_board.slots[status.STOP] == status.FOR_MEMORY
    assert "(pid 2) grows" in run_board.read(status.Text.STOP_REASON)
    assert LIMIT.bytes / 2 < used < LIMIT.bytes - mib_per_sec * MIB


def test_a_run_that_ignores_the_stop_is_ended(follow):
    messages, _ = follow(lambda t: 100 * t, 60, planned_mib=600, until_stop=False)
    assert "without pausing to save" in messages[-1]


def test_the_guard_leaves_start_up_to_the_plan(follow, run_board):
    follow(lambda t: 9000, 10, planned_mib=0)
    assert not run_board.slots[status.STOP]


def test_require_memory_uses_the_limit_in_force(run_board):
    run_board.slots[status.LIMIT_BYTES] = usage.tree_rss() * 2 + 256 * MIB
    usage.require_memory(MIB, "The rollout", "Shorten it.")
    with pytest.raises(ConfigError, match=r"The rollout .* 1024.00 GiB.* Shorten it") as error:
        usage.require_memory(2**40, "The rollout", "Shorten it.", "train_eval.rollout_length")
    assert error.value.settings == ("train_eval.rollout_length",)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS shows no other process's peak")
@pytest.mark.parametrize("scan", [False, True])
def test_the_peak_holds_a_childs_spike_after_it_has_gone(run_board, monkeypatch, scan):
    if scan:
        monkeypatch.setattr(tree, "_PROC_LISTS_CHILDREN", False)
    before = usage.peak_tree_rss()
    code = "len(b'x' * 2**27); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert usage.tree_rss() < before + 100 * MIB
        child.communicate(b"\n")
    assert usage.peak_tree_rss() > before + 128 * MIB
