"""`watch` without a supervisor, as in a script or a notebook."""

import signal
import threading
import time

import pytest

from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.supervision import phases, watchdog
from tfa_ext.supervision.watch import watch


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


def test_an_interrupt_is_a_stop_and_everything_is_restored(run_board):
    before = handlers(), set(threading.enumerate())
    with pytest.raises(phases.StopRequested) as stop, watch(30):
        assert phases.stall_timeout() == 30
        signal.raise_signal(signal.SIGINT)
        phases.poll()
    assert stop.value.signal_number == signal.SIGINT
    assert handlers() == before[0]
    assert set(threading.enumerate()) <= before[1]
    phases.poll()


def test_a_second_interrupt_raises_at_once(run_board):
    with pytest.raises(KeyboardInterrupt), watch(30), phases.phase("save"):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("went on")


def test_an_interrupt_after_the_last_poll_reaches_the_caller(run_board):
    seen = []
    before = signal.signal(signal.SIGINT, lambda number, _: seen.append(number))
    try:
        with watch(30):
            signal.raise_signal(signal.SIGINT)
            assert not seen
    finally:
        signal.signal(signal.SIGINT, before)
    assert seen == [signal.SIGINT]


def test_an_unheard_interrupt_becomes_keyboard_interrupt(start):
    run = start("sleeps", "library").ready()
    run.send(signal.SIGINT)
    run.wait()
    assert run.err.endswith("KeyboardInterrupt\n")


def test_a_stall_in_a_blocking_call_raises(start):
    run = start("sleeps_past_deadline", "library")
    assert run.wait() == 1
    assert "Stacks of the trainer" in run.err
    assert "TrainingError: The run stalled in train" in run.err


def test_a_stall_raises_in_another_thread_too(run_board, monkeypatch):
    monkeypatch.setattr(watchdog, "_SLACK_SECS", 0)
    errors = []

    def train():
        try:
            with watch(0.3), phases.phase("train"):
                for _ in range(3000):
                    time.sleep(0.01)
        except TrainingError as error:
            errors.append(str(error))

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert "stalled in train" in errors[0]


@pytest.mark.parametrize("setting", ["stall_timeout_secs", "memory_limit_gb"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), "5"])
def test_a_bad_setting_is_refused_by_name(run_board, setting, value):
    before = handlers()
    with pytest.raises(ConfigError) as error, watch(**{setting: value}):
        pass
    assert error.value.settings == (f"train_eval.{setting}",)
    assert handlers() == before
