"""The supervisor, against real processes and signals."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tfa_ext


@pytest.mark.parametrize(
    ("number", "to", "status"),
    [
        (signal.SIGINT, "group", 130),
        (signal.SIGINT, "supervisor", 130),
        (signal.SIGINT, "trainer", 130),
        (signal.SIGTERM, "group", 143),
        (signal.SIGTERM, "supervisor", 143),
        (getattr(signal, "SIGHUP", None), "group", 143),
    ],
)
def test_a_signal_saves_and_exits(start, number, to, status):
    run = start("healthy").ready()
    run.send(number, to)
    assert run.wait() == status
    assert run.saved
    assert "Traceback" not in run.err


def test_a_stuck_run_is_killed_even_if_only_the_trainer_got_the_signal(start):
    run = start("stuck").ready()
    run.send(signal.SIGTERM, "trainer")
    assert run.wait() == 143
    assert "still in collect 0.5 s after SIGTERM" in run.err
    assert run.summary["status"] == "interrupted"
    assert not run.survivors()


def test_a_second_interrupt_ends_the_run_at_once(start):
    run = start("slow_to_save").ready()
    run.send(signal.SIGINT)
    run.until(lambda: "saving" in run.out and "Stopping" in run.err)
    time.sleep(0.2)
    run.send(signal.SIGINT)
    assert run.wait() == 130
    assert "second Ctrl+C" in run.err


def test_an_interrupt_in_start_up_is_prompt_and_quiet(start):
    run = start("stuck_in_start_up").ready()
    run.send(signal.SIGINT)
    assert run.wait() == 130
    assert run.err == "Stopped by SIGINT during start-up, with nothing to save.\n"


def test_an_interrupt_before_the_trainer_has_handlers_is_quiet(start):
    run = start("healthy")
    while not psutil.Process(run.pid).children():
        time.sleep(0.002)
    run.send(signal.SIGINT)
    assert run.wait() == 130
    assert "Traceback" not in run.err


def test_a_stall_that_holds_the_gil_is_reported_with_all_stacks(start):
    run = start("stalls").ready()
    assert run.wait() == 1
    assert re.search(r"stalled in collect: .* environment 3", run.err)
    assert "in stalls" in run.err
    assert "in stuck_worker" in run.err
    assert run.summary["status"] == "failed"
    assert run.summary["env_steps"] == 7
    assert "stalled in collect" in run.summary["error"]
    assert not run.survivors()


def test_suspending_the_whole_run_is_not_a_stall(start):
    run = start("impatient").ready()
    run.send(signal.SIGSTOP)
    time.sleep(2)
    run.send(signal.SIGCONT, "supervisor")
    time.sleep(0.3)
    run.send(signal.SIGCONT)
    run.send(signal.SIGTERM)
    assert run.wait() == 143
    assert run.saved


def test_heartbeats_fill_only_silence(start):
    run = start("silent_for_a_while")
    assert run.wait() == 0
    assert "still in train after" in run.err
    assert "collect" not in run.err
    assert len(run.err.splitlines()) <= 2


def test_a_fast_leak_is_saved_and_stopped_under_the_limit(start):
    run = start("leaky").ready()
    assert run.wait() == 1
    reason = (run.folder / "saved").read_text()
    assert f"the trainer (pid {run.trainer_pid})" in reason
    assert "raise train_eval.memory_limit_gb" in reason
    assert int(run.out.split()[-1]) > 0


def test_a_crash_names_the_signal_and_the_place(start):
    run = start("crashes")
    assert run.wait() == 1
    assert "killed by SIGSEGV in train" in run.err
    assert "in crashes" in run.err
    assert run.summary["status"] == "failed"


def test_a_killed_trainer_suggests_the_oom_killer(start):
    run = start("stuck").ready()
    run.send(signal.SIGKILL, "trainer")
    assert run.wait() == 1
    assert "OOM killer" in run.summary["error"]
    assert not run.survivors()


@pytest.mark.parametrize(
    ("target", "message"),
    [("raises", "ZeroDivisionError: a bug"), ("exits_behind_our_back", "exited with status 0")],
)
def test_a_target_that_does_not_return_fails(start, target, message):
    run = start(target)
    assert run.wait() == 1
    assert message in run.err


def test_nothing_outlives_a_killed_supervisor(start):
    run = start("stuck").ready()
    assert len(run.survivors()) >= 2
    run.send(signal.SIGKILL, "supervisor")
    run.until(lambda: not run.survivors())
    assert not list((run.folder / "tmp").iterdir())
    assert run.err == ""


def test_threads_workers_and_orphans_do_not_outlive_a_return(start):
    run = start("leaves_a_mess")
    assert run.wait() == 7
    assert not psutil.pid_exists(int(run.out.split()[1]))
    assert run.err == ""


def test_a_closed_pipe_saves_and_stops_quietly(start):
    run = start("chatty", stdout=subprocess.PIPE)
    run.process.stdout.readline()
    run.process.stdout.close()
    assert run.wait() == 141
    assert run.saved
    assert run.err == ""


@pytest.mark.parametrize("mode", ["supervised", "library"])
def test_a_signal_to_a_fork_does_not_stop_the_run(start, mode):
    assert start("terminates_a_fork", mode).wait() == 0


def test_a_worker_follows_its_parent_process_not_the_starting_thread(start):
    run = start("starts_worker_from_a_thread", "library").ready()
    run.send(signal.SIGKILL, "trainer")
    run.until(lambda: not run.survivors())


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(Path(tfa_ext.__file__).parents[1])!r})\n"
        "from tfa_ext.supervision.process.supervisor import run_supervised\n"
        "sys.exit(run_supervised(int))\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert '__name__ == "__main__"' in result.stderr
