"""Each fault that a run guards against, injected into a real run or a stub of one."""

import os
import re
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from commands import QUICK, TESTS, Command, Python, faulty, wait_until
from forks import BRIEF

import tfa_ext
from tfa_ext.reporting import run_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals and limits")
ENDLESS = "--num-timesteps=1e9"
WORKERS = "--gin_param=load_environment.num_workers=2"
IMPATIENT = "--gin_param=train_eval.stall_timeout_secs=4"


def are_gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def stub(folder, fault, workers=0, stall_timeout_secs=1):
    return Python(folder, TESTS / "stub_trainer.py", fault, workers, stall_timeout_secs)


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        ({"fault": "native_op"}, 0, ["collect", "environment 2", "dequeue"]),
        ({"fault": "hang"}, 2, ["nvironment 2", "_misbehave"]),
        ({"fault": "raise"}, 2, ["nvironment 2", "injected fault", "Traceback"]),
        ({"fault": "signal", "signal_name": "SIGSEGV"}, 0, ["environment 2", "SIGSEGV"]),
    ],
    ids=lambda value: value["fault"] if isinstance(value, dict) else "",
)
def test_a_failing_environment_is_named(tmp_path, fault, workers, words):
    output = stub(tmp_path, fault | {"step": 9, "only_index": 2}, workers).finish(1)
    assert [word for word in words if word not in output] == [], output


def test_a_failing_environment_ends_the_run_and_nothing_of_it_is_learnt(tmp_path):
    flags = faulty(fault="hold_gil", step=9, only_index=2)
    run = Command(tmp_path / "run", *QUICK, *flags, IMPATIENT, env=BRIEF)
    output = run.finish(1)
    assert all(word in output for word in ("collect", "environment 2", "_hold_the_gil")), output
    assert run.summary["status"] == "failed"
    with np.load(max((run.root / "checkpoints").glob("ckpt-*.npz"))) as saved:
        assert saved["normalizer/0/count"] < 1 and saved["train_step"] == 0  # nothing got in


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        ("inf_reward", 2, ["step 9", "reward"]),
        ("shape_observation", 0, ["step 9", "shape"]),
        ("nan_observation", 0, ["step 9", "observation"]),
        ("signal", 2, ["SIGKILL"]),
    ],
)
@pytest.mark.usefixtures("_once_without_exports", "_once_without_xla")
def test_the_other_faults_end_a_run_in_the_same_way(tmp_path, fault, workers, words):
    bindings = {
        "load_environment.env_kwargs": {"fault": fault, "step": 9, "only_index": 2},
        "load_environment.num_workers": workers,
    }
    options = {"env_name": "fault_envs:Faulty-v0", "use_rnd": False, "num_eval_episodes": 0}
    with pytest.raises(tfa_ext.TrainingError) as caught:
        tfa_ext.train_eval(tmp_path, gin_param=bindings, **options)
    assert all(each in str(caught.value) for each in ("nvironment 2", *words))
    assert run_files.read_json(tmp_path / "summary.json")["status"] == "failed"
    with np.load(max(tmp_path.glob("checkpoints/ckpt-*.npz"))) as saved:
        assert saved["normalizer/0/count"] < 1 and saved["train_step"] == 0


def test_a_worker_that_blocks_at_start(tmp_path):
    output = stub(tmp_path, {"fault": "hang", "when": "init"}, 2, 3).finish(1)
    assert re.search("nvironment [02]", output) and "_misbehave" in output  # both workers block


def test_a_worker_that_blocks_at_close_loses_no_work(tmp_path):
    flags = (*faulty(fault="hang", when="close", only_index=3), WORKERS, IMPATIENT)
    run = Command(tmp_path / "run", *QUICK, *flags, "--num-timesteps=64", env=BRIEF)
    assert "nvironment 3" in run.finish(1)
    assert run.summary["env_steps"] == 64


def test_slowness_and_sleep_do_not_trip_the_watchdog_and_sigint_saves(tmp_path):
    # A rollout takes 3.2 s, the first compile takes longer, and the deadline is 2 s.
    flags = (*faulty(fault="slow", seconds=0.05), "--gin_param=train_eval.stall_timeout_secs=2")
    with Command(tmp_path / "run", *QUICK, *flags, ENDLESS, env={"TF_XLA_FLAGS": ""}) as run:
        run.wait_for("steps/s")
        os.killpg(run.process.pid, signal.SIGSTOP)
        time.sleep(4)
        os.killpg(run.process.pid, signal.SIGCONT)
        time.sleep(1.5)
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal sends it
        assert run.process.wait(5) == 130, run.output
    assert run.summary["status"] == "interrupted" and run.summary["env_steps"] >= 64
    assert "Traceback" not in run.output


def test_one_folder_through_a_signal_a_rival_sigkill_and_damage(tmp_path):
    root = tmp_path / "run"
    flags = (*QUICK, *faulty(), WORKERS, "--gin_param=train_eval.checkpoint_interval_secs=0")
    with Command(root, *flags, ENDLESS, env=BRIEF) as first:
        first.wait_for("steps/s")
        rival = Command(root, *flags, ENDLESS, env=BRIEF).finish(2)
        assert f"in use by another run (pid {first.process.pid})" in rival
        first.process.send_signal(signal.SIGUSR1)  # as Slurm warns a job
        assert first.process.wait(5) == 143
    stopped_at = first.summary["env_steps"]
    assert "Stopped: received SIGUSR1" in first.output

    with Command(root, *flags, ENDLESS, env=BRIEF) as second:
        second.wait_for(f"Resuming from {stopped_at:,} steps")
        wait_until(lambda: second.summary["env_steps"] > stopped_at + 256, "progress")
        family = second.family()
        second.process.kill()
    assert len(family) == 4
    wait_until(lambda: are_gone(family), "the children to die")

    newest = max((root / "checkpoints").glob("ckpt-*.npz"))
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 :] = bytes(len(content) - len(content) // 2)
    newest.write_bytes(content)
    with open(root / "metrics.jsonl", "a") as metrics:
        metrics.write('{"env_steps": 99999999}\n{"env_st')
    budget = second.summary["env_steps"] + 256
    third = Command(root, *flags, f"--num-timesteps={budget}", env=BRIEF)
    assert f"{newest.name} is damaged" in third.finish(0)
    steps = [record["env_steps"] for record in third.metrics]
    assert steps == sorted(set(steps)) and steps[-1] == budget


def test_ctrl_c_ends_a_stuck_run(tmp_path):
    marker = tmp_path / "stuck"
    flags = faulty(fault="hold_gil", step=5, marker=str(marker))
    with Command(tmp_path / "run", *QUICK, *flags, env=BRIEF) as run:
        wait_until(marker.exists, "the fault")
        family = run.family()
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait(5) == 130
    assert are_gone(family)
    assert run.summary["status"] == "interrupted"
    assert list((run.root / "checkpoints").glob("ckpt-*.npz"))


def test_a_second_ctrl_c_ends_it_at_once(tmp_path):
    marker = tmp_path / "stuck"
    with stub(tmp_path, {"fault": "hold_gil", "marker": str(marker)}, 0, 60) as run:
        wait_until(marker.exists, "the fault")
        family = run.family()
        run.process.send_signal(signal.SIGINT)
        time.sleep(0.6)
        run.process.send_signal(signal.SIGINT)
        assert "Ended at once" in run.finish(130)
    assert are_gone(family)


def test_a_plan_that_does_not_fit_is_refused_with_overrides_that_do(tmp_path):
    flags = (
        *QUICK,
        "--env=fault_envs:Pictures-v0",
        "--num_parallel_environments=256",
        "--gin_param=train_eval.rollout_length=4096",
        "--gin_param=train_eval.memory_limit_gb=2",
    )
    output = Command(tmp_path / "run", *flags).finish(2)
    assert "does not fit" in output and not (tmp_path / "run").exists()
    override = re.search(r"fits:\n  (.+)", output)[1].split()
    Command(tmp_path / "run", *flags, *override, "--dry_run").finish(0)
    assert not (tmp_path / "run").exists()


def test_a_leak_is_traced_to_its_process_and_the_run_saves_near_the_limit(tmp_path):
    flags = (*faulty(fault="leak", leak_mb=0.08, only_index=3), WORKERS, ENDLESS)
    limit = "--gin_param=train_eval.memory_limit_gb=1.7"
    run = Command(tmp_path / "run", *QUICK, *flags, limit, cold=True)
    output = run.finish(1)
    assert "worker" in run.summary["error"] and "Saved at" in output
    assert run.summary["env_steps"] > 0 and run.summary["peak_rss_bytes"] < 1.7 * 2**30


def test_a_failed_write_harms_no_earlier_checkpoint(tmp_path):
    """A limit on file size fails a write just where a full disk would, and needs no privileges."""
    flags = (*QUICK, *faulty(), "--gin_param=train_eval.checkpoint_interval_secs=0")
    with Command(tmp_path / "run", *flags, ENDLESS, env=BRIEF) as run:
        run.wait_for("steps/s")
        run.family()[1].rlimit(psutil.RLIMIT_FSIZE, (6000, 6000))
        output = run.finish(1)
    assert "Cannot write" in output and "Traceback" not in output
    saved = sorted((run.root / "checkpoints").iterdir())
    assert saved
    for path in saved:
        with np.load(path) as arrays:
            assert np.isfinite(arrays["network/0"]).all()


def test_a_gpu_that_hangs_is_an_announced_fallback(tmp_path):
    """The script stands in a probe that never answers, as on a GPU that the build cannot use."""
    script = tmp_path / "bad_gpu.py"
    script.write_text(
        "import sys\n"
        "from tfa_ext.cli import main\n"
        "from tfa_ext.supervision import devices\n"
        "probe = devices.probe_gpus\n"
        "devices.probe_gpus = lambda _: probe(2)\n"
        "devices.gpu_may_be_present = lambda: True\n"
        "devices._PROBE = 'import time; time.sleep(999)'\n"
        "if __name__ == '__main__': main(['rnd', *sys.argv[1:]])\n"
    )
    flags = (*QUICK, "--dry_run", "--gin_param=ActorCriticNetwork.hidden_sizes=(1024, 512)")
    output = Command(tmp_path / "run", *flags, script=script).finish(0)
    assert "falls back to the CPU" in output and "Device: CPU" in output
