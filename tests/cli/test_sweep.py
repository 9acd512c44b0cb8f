"""Sweeps: one of real runs, and the rest of stand-ins that end at once."""

import os
import re
import runpy
import shutil
import signal
import sys

import forks
import optuna
import pytest
import stand_in_run
from commands import QUICK, TESTS, Command, Python, wait_until
from test_comparisons import table

import tfa_ext
from tfa_ext.cli import main, process, sweep_checks
from tfa_ext.configuration import files
from tfa_ext.reporting import run_files
from tfa_ext.sweeps import objective, pool, space
from tfa_ext.sweeps.trials import Sweep

RATES = "--vary=Adam.learning_rate=[1e-3, 3e-3, 2e-3]"
SCRIPT = """
import sys, stand_in_run
from tfa_ext.cli import main, sweep_checks
from tfa_ext.sweeps import pool
pool._BOOT, pool._TICK_SECS = stand_in_run.BOOT, 0.02
sweep_checks.rehearse = lambda plan, aloud: sweep_checks.Findings(plan, 2**20, 4.0)
main(["sweep", "rnd", *sys.argv[1:]])
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    """Runs a sweep of stand-ins in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pool, "_BOOT", stand_in_run.BOOT)
    monkeypatch.setattr(pool, "_TICK_SECS", 0.02)
    monkeypatch.setattr("tfa_ext.sweeps.trials._LOOK_SECS", 0.02)
    monkeypatch.setattr(process, "load_package", lambda: None)
    monkeypatch.setattr(sweep_checks, "run_supervised", lambda target, *args: target(*args))

    def run(*flags, algorithms="rnd", status=0, rehearses=False):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=f"^{status}$"):
            if not rehearses:
                patch.setattr(
                    sweep_checks, "rehearse", lambda p, aloud: sweep_checks.Findings(p, 2**20, 4.0)
                )
            main(["sweep", algorithms, "--root_dir=s?%41", "--env=CartPole-v1", *flags])
        return "".join(capsys.readouterr())

    run.root = tmp_path / "s?%41"
    return run


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sweep.py").write_text(SCRIPT)
    return tmp_path / "sweep.py"


def real_sweep(folder, *flags, env=forks.BRIEF):
    command = ("-m", "tfa_ext", "sweep", "rnd", *flags)
    return Python(folder, *command, cwd=folder, env=env)


def ranking(output):
    return [line.split() for line in re.search(r"Rank .*\n((?: .+\n)+)", output)[1].splitlines()]


def starts(root):
    logs = sorted(root.glob("trial-*/*/*.log"))
    return {log.relative_to(root).as_posix(): log.read_text().count("Started") for log in logs}


@pytest.mark.usefixtures("_once_without_xla", "_once_without_exports")
def test_real_runs_a_refused_one_and_a_best_file_that_repeats_the_best_run(tmp_path):
    flags = ("--root_dir=sweep", "--env=CartPole-v1", "--num-timesteps=256", "--seeds=7")
    output = real_sweep(tmp_path, *QUICK, *flags, "--vary=Adam.learning_rate=[-1, 0.02]").finish(0)
    assert "Trial 0 failed on CartPole-v1, seed 7: Adam.learning_rate = -1 is not valid" in output
    theirs = list(run_files.read_metrics(tmp_path / "sweep/trial-001/CartPole-v1/seed-7"))[-1]
    assert float(ranking(output)[0][2]) == pytest.approx(theirs["episode_return"], abs=0.05)
    again = tfa_ext.train_eval(
        tmp_path / "run", gin_file=tmp_path / "sweep/best.gin", random_seed=7
    )
    assert again.metrics[-1]["loss"] == pytest.approx(theirs["loss"], rel=1e-3)


@pytest.fixture
def stored(tmp_path):
    """A sweep of the first format, with a finished, a failed and an interrupted trial."""
    shutil.copytree(TESTS / "cli/sweep_format_1", tmp_path, dirs_exist_ok=True)
    return (
        *("--root_dir=sweep", "--gin_file=mine.gin", "--env=CartPole-v1", "--nouse_rnd"),
        *("--seeds=1", "--num_environment_steps=32768", "--num_parallel_environments=4"),
        *("--num_eval_episodes=1", "--gin_param=train_eval.log_interval_steps=8192"),
        *(
            "--gin_param=train_eval.keep_checkpoints=2",
            "--vary=Adam.learning_rate=[1e-3, -1, 3e-3]",
        ),
    )


def test_a_stored_sweep_reports_and_resumes(tmp_path, stored):
    rows = [(row["group"], row["unfinished"], row["steps"]) for row in table(tmp_path / "sweep")]
    assert rows == [("PPO, learning_rate = 0.001", "0", "32768")]
    output = real_sweep(tmp_path, *stored, env={forks.SKIPS_EXPORTS: "1"}).finish(0)
    rows = {row[-1]: row[:-4] for row in ranking(output)}
    assert rows["0.001"][1:] == ["0", "209"] and rows["-1"] == ["1", "failed"]
    logs = {path.parts[-3]: path.read_text() for path in tmp_path.glob("sweep/*/*/*.log")}
    assert "trial-000" not in logs and "Resuming from 512 steps" in logs["trial-002"]
    assert [row["unfinished"] for row in table(tmp_path / "sweep")] == ["0", "0"]


def test_a_stored_sweep_notices_an_edited_include_by_its_runs(tmp_path, stored, sweep):
    base = tmp_path / "base.gin"
    base.write_text(base.read_text().replace("0.95", "0.5"))
    assert "gamma = 0.95'] there, and ['RndPpoAgent.gamma = 0.5']" in sweep(*stored, status=2)


def test_an_edited_include_reaches_no_trial(tmp_path, sweep, monkeypatch):
    (tmp_path / "mine.gin").write_text("include 'base.gin'\ntrain_eval.rollout_length = 16\n")
    base, begin = tmp_path / "base.gin", Sweep._begin_trial
    base.write_text("RndPpoAgent.gamma = 0.9\n")

    def edit_and_begin(self):
        base.write_text("RndPpoAgent.gamma = 0.5\n")
        begin(self)

    flags = ("--gin_file=mine.gin", RATES, "--seeds=1")
    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "_begin_trial", edit_and_begin)
        sweep(*flags)
    runs = [run_files.read_settings(run) for run in sweep.root.glob("*/*/seed-1")]
    assert [each["RndPpoAgent.gamma"] for each in runs] == ["0.9"] * 3
    refusal = sweep(*flags, status=2)
    assert "gamma = 0.5" in refusal and "rollout_length" not in refusal
    base.write_bytes(b"# as it was\r\nRndPpoAgent.gamma=0.90\r\n")
    sweep(*flags)


def test_an_edited_preset_reaches_no_trial(tmp_path, sweep, monkeypatch):
    presets = shutil.copytree(files.PRESETS, tmp_path / "presets")
    monkeypatch.setattr(files, "PRESETS", presets)
    flags = ("--vary=Adam.learning_rate=log(1, 9)", "--nouse_rnd", "--seeds=1")
    sweep(*flags, "--trials=1", rehearses=True)
    with open(presets / "rnd/discrete.gin", "a") as preset:
        preset.write("RndPpoAgent.clip_ratio = 0.7\n")
    output = sweep(*flags, "--trials=2", rehearses=True)
    assert output.count("the sweep keeps") == 1
    assert "RndPpoAgent.clip_ratio = 0.2\n" in (sweep.root / "best.gin").read_text()


def test_runs_on_an_edited_environment_are_not_ranked_with_the_others(sweep, monkeypatch):
    flags = ("--vary=Adam.learning_rate=log(1, 9999)", "--seeds=1")
    monkeypatch.setenv("STAND_IN_CODE", "#1")
    sweep(*flags, "--trials=1")
    monkeypatch.setenv("STAND_IN_CODE", "#2")
    assert "The code of CartPole-v1 has changed" in sweep(*flags, "--trials=2", status=1)


@pytest.mark.parametrize("vary", [[RATES], ["--vary=Adam.learning_rate=log(1, 9)", "--trials=2"]])
def test_repeating_the_command_finishes_the_trials_that_failed(sweep, monkeypatch, vary):
    monkeypatch.setenv("STAND_IN_DISK_FULL", "1")
    failed = ranking(sweep(*vary, "--seeds=1,2", "--jobs=1", status=1))
    monkeypatch.delenv("STAND_IN_DISK_FULL")
    output = sweep(*vary, "--seeds=1,2")
    assert {(row[1], row[-1]) for row in ranking(output)} == {(row[0], row[-1]) for row in failed}
    assert "failed" not in output and list(starts(sweep.root).values()) == [1, 2] * len(failed)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_sweep_that_is_ended_resumes_and_repeats_no_finished_run(
    tmp_path, script, number, status
):
    root, flags = tmp_path / "sweep", (RATES, "--env=CartPole-v1,Acrobot-v1", "--seeds=1,2")
    gate = {"STAND_IN_GATE": str(tmp_path / "never")}
    with Command(root, *flags, "--jobs=2", script=script, env=gate) as first:
        wait_until(lambda: len(list(root.glob("*/*/seed-2/summary.json"))) == 2, "the gate")
        assert "in use by another sweep" in Command(root, *flags, script=script).finish(2)
        family = first.family()
        os.kill(first.process.pid, number)
        assert first.process.wait(5) == status
    wait_until(
        lambda: not any(p.is_running() and p.status() != "zombie" for p in family), "the end"
    )

    root = root.rename(tmp_path / "moved")
    output = Command(root, *flags, script=script).finish(0)
    again = [f"trial-000/{name}/seed-2.log" for name in ("Acrobot-v1", "CartPole-v1")]
    assert len(starts(root)) == 12 and [k for k, n in starts(root).items() if n > 1] == again
    assert [row[:2] + row[3:5] for row in ranking(output)] == [
        ["1", "1", "302", "-698"],
        ["2", "2", "202", "-798"],
        ["3", "0", "102", "-898"],
    ]
    assert "Adam.learning_rate = 0.003\n" in (root / "best.gin").read_text()
    assert output.count("a line of every run") == 1


def test_pruning_goes_on_where_it_was_killed(tmp_path, script):
    root = tmp_path / "sweep"
    flags = ("--vary=Adam.learning_rate=[3e-3, 1e-3]", "--env=A", "--prune", "--jobs=1")
    with Command(root, *flags, script=script, env={"STAND_IN_GATE": str(root / "never")}):
        wait_until((root / "trial-000/A/seed-2/summary.json").exists, "the gate")
    output = Command(root, *flags, script=script).finish(0)
    assert [row[:2] for row in ranking(output)] == [["1", "0"], ["1", "pruned"]]
    assert "Warning" not in output


def test_two_machines_share_a_grid(tmp_path, script):
    storage = f"sqlite:///{tmp_path / 'shared.db'}"
    flags = (RATES, "--env=CartPole-v1", "--jobs=1", "--seeds=2", f"--storage={storage}")
    gate = tmp_path / "gate"
    with Command(tmp_path / "a", *flags, script=script, env={"STAND_IN_GATE": str(gate)}) as one:
        one.wait_for("Trial 0")
        other = Command(tmp_path / "b", *flags, script=script).finish(0)
        assert ranking(other)[-1][:2] == ["0", "running"]
        gate.touch()
        assert [row[1] for row in ranking(one.finish(0))] == ["1", "2", "0"]
    assert (len(starts(tmp_path / "a")), len(starts(tmp_path / "b"))) == (1, 2)
    assert optuna.load_study(study_name="sweep", storage=storage).best_value == pytest.approx(302)


def test_failures_are_recorded_and_a_large_run_waits_for_memory(sweep):
    output = sweep("--vary=RndPpoAgent.gamma=[0.1, 0.2, 0.3, 0.9]", "--seeds=1", "--jobs=2")
    assert [row[:2] for row in ranking(output)[:4]] == [
        *(["1", "2"], ["2", "3"], ["0", "failed"], ["1", "failed"])
    ]
    assert "Trial 0 failed on CartPole-v1, seed 1: The gradient was not finite." in output
    assert "KeyError: 'no such thing'" in output
    log = (sweep.root / "trial-002/CartPole-v1/seed-1.log").read_text()
    assert re.findall(r"Started with (\S+)", log) == ["1.9", "3.8"]  # of 4 GiB, less the margin


def test_a_sweep_with_no_finished_trial_fails(sweep):
    assert "No trial has finished" in sweep("--gin_param=RndPpoAgent.gamma = 0.1", status=1)
    assert not (sweep.root / "best.gin").exists()


def test_pruning_stops_the_trial_that_is_behind_in_the_middle_of_a_run(sweep):
    """The stand-in with the rate 0.0005 would never end."""
    rates = "--vary=Adam.learning_rate=[2e-3, 5e-4, 3e-3]"
    output = sweep(rates, "--seeds=1,3", "--jobs=1", "--prune")
    assert [row[:2] for row in ranking(output)] == [["1", "2"], ["2", "0"], ["1", "pruned"]]
    assert len(starts(sweep.root)) == 5


def test_a_search_stays_in_its_ranges_repeats_no_trial_and_can_be_extended(sweep):
    flags = ("--vary=Adam.learning_rate=log(1e-3, 1e-2)", "--seeds=1")
    rates = [float(row[-1]) for row in ranking(sweep(*flags, "--trials=3"))]
    assert rates == sorted(rates, reverse=True) and 1e-3 <= rates[-1] < rates[0] <= 1e-2
    assert set(rates) < {float(row[-1]) for row in ranking(sweep(*flags, "--trials=5"))}
    assert set(starts(sweep.root).values()) == {1}
    assert "--seeds: [1] there, and [2] here" in sweep(*flags, "--seeds=2", status=2)
    assert "does not know" in sweep(*flags, "--study=other", status=2)

    few = ("--vary=RndPpoAgent.num_epochs=integers(1, 2)", "--seeds=1", "--root_dir=few")
    epochs = [row[-1] for row in ranking(sweep(*few, "--trials=6"))]
    assert sorted(epochs) in (["1"], ["2"], ["1", "2"])


def test_each_algorithm_takes_only_the_settings_and_flags_that_it_uses(sweep):
    flags = (RATES, "--vary=Kfac.damping=[0.1, 0.2]", "--nouse_rnd", "--seeds=1")
    output = sweep(*flags, "--gin_param=Kfac.momentum=0.5", algorithms="rnd,acktr", rehearses=True)
    rows = ranking(output)
    assert [row[3:5] for row in rows] == [
        *[["rnd,", "Adam.learning_rate"]] * 3,
        *[["acktr,", "Kfac.damping"]] * 2,
    ]
    texts = [path.read_text() for path in sorted(sweep.root.glob("*/settings.gin"))]
    assert ["use_rnd = False" in text for text in texts] == [True] * 3 + [False] * 2
    assert ["Kfac.momentum" in text for text in texts] == [False] * 3 + [True] * 2


def test_a_setting_is_varied_only_where_another_turns_it_on(sweep):
    flags = ("--vary=RndPpoAgent.use_rnd=[True, False]", "--vary=RndBonus.warm_up_steps=[8, 16]")
    output = sweep(*flags, "--seeds=1", rehearses=True)
    assert "3 trials" in output and [row[-1] for row in ranking(output)] == ["8", "16", "False"]


def test_each_environment_gets_only_the_settings_that_it_uses(sweep):
    flags = ("--env=CartPole-v1,ALE/Pong-v5", "--gin_param=AtariProtocol.max_episode_frames=99")
    small = ("--num_parallel_environments=2", "--gin_param=train_eval.rollout_length=8")
    sweep(*flags, *small, "--nouse_rnd", "--seeds=1", rehearses=True)
    texts = [path.read_text() for path in sorted(sweep.root.glob("*/*/settings.gin"))]
    assert ["max_episode_frames" in text for text in texts] == [True, False]


def test_a_thread_count_that_is_set_holds(sweep, monkeypatch):
    def rehearse(plan, aloud):
        return sweep_checks.Findings(plan, 2**20, 4.0, 3, {"train_eval.num_threads"})

    monkeypatch.setattr(sweep_checks, "rehearse", rehearse)
    monkeypatch.setattr("tfa_ext.supervision.memory.limits.cpu_limit", lambda: 7)
    assert "2 at a time. A run has 3 threads" in sweep(rehearses=True)
    assert "Threads: None" in (sweep.root / "trial-000/CartPole-v1/seed-1.log").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary=Adam.learning_rat=[1]"], "Did you mean Adam.learning_rate"),
        (["--vary=RndPpoAgent.bonus=[None, @Nothing()]"], "Nothing"),
        (["--vary=Kfac.damping=[1, 2]", "--nouse_rnd"], "never use Kfac.damping"),
        ([RATES, "--vary=Kfac.damping=log(1, 2)", "--nouse_rnd"], "never use Kfac.damping"),
        (["--gin_param=Kfac.damping=1", "--nouse_rnd"], "never uses Kfac.damping"),
        (["--gin_param=train_eval.random_seed=5", "--nouse_rnd"], "its seeds from --seeds"),
        (["--vary=RndPpoAgent.num_epochs=[1, 2]", "--num_epochs=3"], "--num_epochs would have no"),
        (["--vary=Adam.learning_rate=1e-3,1e-4"], "Cannot read --vary"),
        (["--vary=Adam.learning_rate=[1e-3, 0.001]"], "twice"),
        (["--vary=Adam.learning_rate=log(0, 1)"], "above 0"),
        (["--vary=RndPpoAgent.num_epochs=integers(1, 2.5)"], "whole numbers"),
        (["--vary=[1, 2]"], "a setting's name"),
        (["--vary=train_eval.random_seed=[1, 2]"], "--seeds"),
        ([RATES, "--trials=5"], "--trials is for a search"),
        ([f"--vary=A.{name}=[1, 2, 3, 4]" for name in "abcde"], "the limit is 1,000"),
        (["--seeds=1-3"], "such as 1,2,3"),
        (["--env=CartPol-v1"], "CartPole"),
        (["--jobs=100000", "--nouse_rnd"], "do not fit together"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(sweep, flags, words):
    assert words in sweep(*flags, status=2, rehearses=True)
    assert not sweep.root.exists()


def test_values_keep_their_gin_form():
    parsed = space.parse(["a/B.c = [(64, 64), 'x,y', @s/Bonus(), @Net, %rate, None, {'k': 1e-3}]"])
    texts = ("(64, 64)", "'x,y'", "@s/Bonus()", "@Net", "%rate", "None", "{'k': 0.001}")
    assert parsed == {"a/B.c": space.Choices(texts)}


def test_no_environment_wins_by_its_units():
    """Half the return on one weighs as much as half on another, whatever their sizes."""
    small, large = (objective.combine({"a": a, "b": b}) for a, b in ((100, 2e4), (200, 1e4)))
    assert small == pytest.approx(large, rel=0.01) == pytest.approx(2e6**0.5, rel=0.01)
    assert objective.combine({"a": -86.5}) == pytest.approx(-86.5)


def test_the_learning_benchmark_compares_gin_files_through_the_pool(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.gin").write_text(
        "train_eval.algorithm = 'acktr'\ntrain_eval.env_name = 'CartPole-v1'\n"
        "train_eval.num_environment_steps = 1\nActorCriticNetwork.hidden_sizes = (4,)\n"
        "AcktrAgent.optimizer = @RMSprop()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["learning.py", "--gin_file=mine.gin", "--seeds=4"])
    runpy.run_module("learning", run_name="__main__")
    assert "| mine.gin |\n| --- | --- | --- | --- |\n| Yours | 1k |" in capsys.readouterr().out
    assert (tmp_path / "runs/learning/own.png").exists()


def test_another_objective_ranks_the_trials_and_is_part_of_the_sweep(sweep):
    sweep(RATES, "--seeds=1", "--objective=-eval_return")
    assert "Adam.learning_rate = 0.001" in (sweep.root / "best.gin").read_text()
    assert "objective" in sweep(RATES, "--seeds=1", status=2)
    assert "info/<key>" in sweep(RATES, "--objective=loss", status=2)
