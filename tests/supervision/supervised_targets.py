"""Small runs without TensorFlow, for tests that need real processes.

Usage: python supervised_targets.py supervised|library TARGET FOLDER
"""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tfa_ext import console
from tfa_ext.supervision import watch as watch_lib
from tfa_ext.supervision import watchdog
from tfa_ext.supervision.memory import usage
from tfa_ext.supervision.phases import StopRequested, phase, poll
from tfa_ext.supervision.process import children, supervisor
from tfa_ext.supervision.watch import watch

MIB = 2**20
REGISTERED_ON_IMPORT = os.getpid()


def ready():
    console.say(f"ready {os.getpid()}")


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def stuck_worker(parent_pid, connection, block):
    children.prepare_child(parent_pid)
    connection.send("prepared")
    block()


def start_stuck_worker(block=hold_the_gil):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=stuck_worker, args=(os.getpid(), theirs, block), daemon=True)
    worker.start()
    ours.recv()
    return worker


def begin_summary(watching, folder):
    (folder / "summary.json").write_text(json.dumps({"status": "running", "env_steps": 7}))
    watching.on_abort(folder / "summary.json")


def collect_until_stopped(folder, step=lambda: None, save_secs=0.3):
    try:
        with phase("collect"):
            ready()
            while True:
                poll(0)
                step()
                time.sleep(0.02)
    except StopRequested as stop:
        with phase("save"):
            console.say("saving")
            time.sleep(save_secs)
            poll()
            (folder / "saved").write_text(stop.reason)
        return 1 if stop.signal_number is None else 128 + stop.signal_number


def healthy(folder):
    with watch(60):
        return collect_until_stopped(folder)


def impatient(folder):
    with watch(1):
        return collect_until_stopped(folder)


def slow_to_save(folder):
    with watch(60):
        return collect_until_stopped(folder, save_secs=1000)


def chatty(folder):
    with watch(60):
        return collect_until_stopped(folder, lambda: console.say("progress"))


def leaky(folder):
    leak = []
    with watch(60) as watching:
        used = usage.tree_rss()
        watching.configure(memory_limit_gb=(used + 640 * MIB) / 2**30, planned_peak_bytes=used)
        status = collect_until_stopped(folder, lambda: leak.append(b"x" * 2 * MIB))
        console.say(f"room {used + 640 * MIB - usage.peak_tree_rss()}")
        return status


def stuck(folder, stall_timeout_secs=60):
    with watch(60) as watching:
        begin_summary(watching, folder)
        start_stuck_worker()
        with phase("collect"):
            watching.configure(stall_timeout_secs=stall_timeout_secs)
            poll(3)
            ready()
            hold_the_gil()


def stalls(folder):
    stuck(folder, stall_timeout_secs=0.2)


def stuck_in_start_up(folder):
    ready()
    hold_the_gil()


def sleeps(folder, stall_timeout_secs=60):
    with watch(stall_timeout_secs), phase("train"):
        ready()
        time.sleep(1000)


def sleeps_past_deadline(folder):
    sleeps(folder, stall_timeout_secs=0.2)


def silent_for_a_while(folder):
    with watch(60):
        with phase("collect"):
            for _ in range(30):
                console.say("progress")
                time.sleep(0.05)
        with phase("train"):
            time.sleep(2)
    return 0


def crashes(folder):
    with watch(60) as watching, phase("train"):
        begin_summary(watching, folder)
        ctypes.string_at(0)


def raises(folder):
    raise ZeroDivisionError("a bug")


def exits_behind_our_back(folder):
    os._exit(0)


def leaves_a_mess(folder):
    assert os.getpid() == REGISTERED_ON_IMPORT
    start_stuck_worker()
    threading.Thread(target=time.sleep, args=(1000,)).start()
    orphan = subprocess.check_output("sleep 1000 >/dev/null 2>&1 & echo $!", shell=True, text=True)
    print(f"orphan {orphan}", end="")
    return 7


def terminates_a_fork(folder):
    with watch(60), phase("collect"):
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,))
        fork.start()
        time.sleep(0.5)
        fork.terminate()
        fork.join()
        poll()
    return 0 if fork.exitcode == -signal.SIGTERM else 3


def starts_worker_from_a_thread(folder):
    workers = []
    thread = threading.Thread(target=lambda: workers.append(start_stuck_worker(signal.pause)))
    thread.start()
    thread.join()
    time.sleep(0.3)
    assert workers[0].is_alive()
    ready()
    time.sleep(1000)


SHORTER_WAITS = {
    "silent_for_a_while": (watchdog, "HEARTBEAT_SECS", 1.0),
    "impatient": (watchdog, "_SLACK_SECS", 0.6),
    "stalls": (watchdog, "_SLACK_SECS", 0.3),
    "sleeps_past_deadline": (watchdog, "_SLACK_SECS", 0.3),
    "sleeps": (watch_lib, "_SECS_TO_HEAR_STOP", 0.3),
    "stuck": (supervisor, "SECS_TO_STOP", 0.5),
}

if __name__ == "__main__":
    mode, name, folder = sys.argv[1:]
    if name in SHORTER_WAITS:
        setattr(*SHORTER_WAITS[name])
    if mode == "supervised":
        sys.exit(supervisor.run_supervised(globals()[name], Path(folder)))
    sys.exit(globals()[name](Path(folder)))
