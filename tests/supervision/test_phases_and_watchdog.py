"""Phases, deadlines and the watchdog, on a clock that the test moves."""

import signal
import time

import pytest

from tfa_ext.supervision import phases, status
from tfa_ext.supervision.watchdog import Watchdog


@pytest.fixture
def heartbeats():
    return []


@pytest.fixture
def stall_within(run_board, clock, heartbeats):
    """Lets some seconds pass under a watchdog with a 5 s timeout, and returns its verdict."""
    run_board.slots[status.STALL_MILLISECONDS] = 5000
    watchdog = Watchdog(run_board, heartbeats.append)

    def pass_time(seconds, step=lambda: None):
        for _ in range(seconds):
            clock(1)
            step()
            if failure := watchdog.check():
                return failure
        return None

    return pass_time


def test_time_is_charged_to_the_innermost_phase(run_board, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    phases.restart_phases()
    with phases.phase("train"):
        now[0] += 1
        with phases.phase("invert"):
            now[0] += 2
        now[0] += 4
        assert phases.phase_seconds() == {"train": 5, "invert": 2}
    now[0] += 8
    assert phases.phase_seconds() == {"train": 5, "invert": 2}


@pytest.mark.parametrize("name", ["save", "close"])
def test_a_stop_waits_for_saving_and_closing(run_board, name):
    run_board.request_stop_for_signal(signal.SIGTERM)
    with phases.phase(name), phases.phase("compile"):
        phases.poll()
    with pytest.raises(phases.StopRequested, match="SIGTERM"):
        phases.poll()


def test_a_deadline_skips_time_asleep(clock):
    deadline = phases.Deadline(2)
    clock(3600)
    assert not deadline.expired()
    clock(1)
    assert not deadline.expired()
    clock(1)
    assert deadline.expired()
    deadline.reset()
    assert not deadline.expired()


def test_slow_progress_is_not_a_stall_and_its_heartbeats_thin_out(stall_within, heartbeats):
    with phases.phase("collect"):
        assert stall_within(200, phases.poll) is None
    assert heartbeats == [f"still in collect after {secs} s" for secs in (10, 30, 70, 130, 190)]


def test_a_quiet_start_is_called_idle_only_once_it_is_long(stall_within, heartbeats):
    with phases.phase("start-up"):
        assert stall_within(71) is None
    assert heartbeats[0] == "still in start-up after 10 s"
    assert heartbeats[-1].endswith("(no progress for 70 s of the 120 s allowed)")


def test_naming_an_environment_is_not_progress(stall_within):
    with phases.phase("collect"):
        assert stall_within(6, lambda: phases.waiting_for(4)) is None
        assert "environment 4" in stall_within(3, lambda: phases.waiting_for(4))


@pytest.mark.parametrize("name", ["start-up", "compile"])
def test_slow_phases_get_longer_but_not_forever(stall_within, name):
    with phases.phase(name):
        assert stall_within(100) is None
        assert f"stalled in {name}" in stall_within(30)


def test_an_environment_gets_no_longer_in_start_up(stall_within):
    with phases.phase("start-up"):
        phases.poll(2)
        assert "environment 2" in stall_within(9)


def test_leaving_a_slow_compile_starts_the_count_again(stall_within):
    with phases.phase("train"):
        with phases.phase("compile"):
            assert stall_within(60) is None
        assert stall_within(5) is None


def test_a_slow_rollout_gives_its_step_and_names_workers_once(run_board, clock, heartbeats):
    watchdog = Watchdog(run_board, heartbeats.append)
    phases.suggest_workers()
    with phases.phase("warm-up"):
        watchdog.check()
        for second in range(1, 72):
            clock(1)
            phases.poll()
            phases.at_rollout_step(min(second, 64), 64)
            watchdog.check()
    first, second, third = heartbeats
    assert "at step 10 of a rollout of 64" in first and "num_workers='auto'" in first
    assert second.endswith("at step 30 of a rollout of 64") and "rollout" not in third
