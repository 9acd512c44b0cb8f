"""A folder is one experiment: what a resumed run may change, and what its record then says.

The runs train a table of values, which needs no compiling.
"""

import functools
import json
import shutil

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
import toy_algorithm
from test_runs import contents

import tfa_ext
from tfa_ext import algorithms
from tfa_ext.reporting import run_files
from tfa_ext.run_folder.checkpoints import Checkpoints, Counters
from tfa_ext.run_folder.history import Difference, Setup
from tfa_ext.training import callbacks
from tfa_ext.training.pace import Pace

pytestmark = pytest.mark.usefixtures("_without_xla", "_without_exports")


class Paying(toy_algorithm.Corridor):
    """Pays at its fifth step, whatever the agent does."""

    def __init__(self, pay=7.0):
        super().__init__()
        self.pay = pay

    def step(self, action):
        return super().step(1)[0], self.pay * (self._cell == 5), self._cell == 5, False, {}


class Halved(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 2


gymnasium.register("Paying-v0", Paying, max_episode_steps=12)


def paying(pay):
    return lambda: gymnasium.wrappers.TimeLimit(Paying(pay), 12)


@pytest.fixture(scope="module", autouse=True)
def _toy_algorithm(tmp_path_factory):
    presets = tmp_path_factory.mktemp("presets")
    (presets / "discrete.gin").write_text("import toy_algorithm\nTableAgent.bonus = @CellBonus()")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(algorithms.TABLE, "toy", toy_algorithm.entry(presets))
        yield


def train(root, steps, **options):
    usual = {"algorithm": "toy", "env_name": "Paying-v0", "num_eval_episodes": 1}
    usual |= {"num_parallel_environments": 4, "rollout_length": 16, "log_interval_steps": 64}
    return tfa_ext.train_eval(root, num_environment_steps=steps, **usual | options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, _toy_algorithm, _without_exports):
    result = train(tmp_path_factory.mktemp("runs") / "run", 256)
    assert result.summary["best_eval_return"] == 7
    return result.root_dir


@pytest.fixture
def root(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def stop_at(steps):
    return [lambda record, _: record["env_steps"] == steps]


@pytest.mark.parametrize(
    ("change", "score"),
    [
        ({"gin_param": {"load_environment.env_kwargs": {"pay": 3.0}}}, 3),
        ({"gin_param": {"load_environment.wrappers": [Halved]}}, 3.5),
        ({"gin_param": {"load_environment.max_episode_steps": 4}}, 0),
        ({"max_eval_episode_steps": 3}, 0),
    ],
)
def test_the_best_starts_anew_when_scores_cannot_be_compared(root, change, score):
    result = train(root, 320, **change)
    assert result.summary["best_eval_return"] == score == result.summary["eval_return"]
    assert Checkpoints(root / "checkpoints").best().counters.env_steps == 320
    if "gin_param" in change:
        assert result.metrics[-1]["best_episode_return"] == score
        assert result.metrics[-1]["episode_return"] <= score
    earlier = root / "earlier/until-256"
    assert tfa_ext.load(earlier).env_steps == 256 and (earlier / "best_policy").is_dir()


@pytest.mark.parametrize("form", [paying, lambda pay: functools.partial(Paying, pay=pay)])
def test_a_function_is_the_same_task_until_it_makes_another(tmp_path, form):
    options = {"max_eval_episode_steps": 20}
    train(tmp_path, 256, env_name=form(7.0), **options)
    assert train(tmp_path, 320, env_name=form(7.0), **options).summary["best_eval_return"] == 7
    assert not (tmp_path / "earlier").exists()
    summary = train(tmp_path, 384, env_name=form(2.0), **options).summary
    assert summary["best_eval_return"] == 2
    assert any(name.startswith("task.") for name in summary["changes"][-1]["after"])


def test_a_damaged_best_is_refused_on_loading_and_its_policy_is_kept(root):
    (root / "checkpoints/best.npz").write_bytes(b"PK")
    (root / "best_policy/mark").touch()
    with pytest.raises(tfa_ext.ConfigError, match="best.npz is damaged.*'latest'"):
        tfa_ext.load(root)
    train(root, 320)
    assert (root / "earlier/until-256/best_policy/mark").exists()
    assert tfa_ext.load(root).env_steps == 320


def test_the_record_says_which_settings_trained_which_steps(root):
    train(root, 288, rollout_length=8)
    summary = train(root, 336, rollout_length=12, num_parallel_environments=2).summary
    budget, length = "train_eval.num_environment_steps", "train_eval.rollout_length"
    count = "train_eval.num_parallel_environments"
    assert summary["changes"] == [
        {
            "env_steps": 256,
            "before": {budget: "256", length: "16"},
            "after": {budget: "288", length: "8"},
        },
        {
            "env_steps": 288,
            "before": {budget: "288", length: "8", count: "4"},
            "after": {budget: "336", length: "12", count: "2"},
        },
    ]
    assert run_files.read_settings(root)[length] == "12"
    assert not (root / "earlier").exists()


@pytest.mark.parametrize(
    ("steps", "change", "cause"),
    [
        (256, {"rollout_length": 8}, "rollout_length was 16 and is now 8"),
        (100, {"gin_param": {"load_environment.env_kwargs": {"pay": 1}}}, "would train none"),
    ],
)
def test_a_change_that_no_step_would_use_is_refused(root, steps, change, cause):
    before = contents(root)
    with pytest.raises(tfa_ext.ConfigError, match=cause):
        train(root, steps, **change)
    assert contents(root) == before


def test_a_longer_warm_up_is_refused_only_once_it_is_over():
    difference = Difference(*(Setup({"Agent.warm_up_steps": text}) for text in ("64", "128")))
    difference.refuse_unused(0, 1000)
    with pytest.raises(tfa_ext.ConfigError, match="past its start"):
        difference.refuse_unused(32, 1000)


def test_another_first_value_of_the_weights_is_refused():
    difference = Difference(*(Setup({"Network.value_gain": text}) for text in ("1", "0.1")))
    with pytest.raises(tfa_ext.ConfigError, match="past its start"):
        difference.refuse_unused(0, 1000)


def test_another_python_object_is_recorded(tmp_path):
    for steps, coefficient in ((64, 1.0), (128, 1.0), (192, 0.5)):
        bonus = toy_algorithm.CellBonus()
        bonus.coefficient = coefficient
        summary = train(tmp_path, steps, gin_param={"TableAgent.bonus": bonus}).summary
    assert ["object.TableAgent.bonus" in each["after"] for each in summary["changes"]] == [
        False,
        True,
    ]


def record_of(root):
    return {p: x for p, x in contents(root).items() if p.parent.name not in ("train", "eval")}


def test_repeating_a_finished_run_on_other_terms_leaves_its_record(root):
    before = record_of(root)
    result = train(root, 128, stall_timeout_secs=77, log_interval_steps=5)
    assert record_of(root) == before
    assert result.summary == json.loads((root / "summary.json").read_text())


def test_settings_that_fail_before_their_first_step_are_not_recorded(root, monkeypatch):
    def fail(*_):
        raise tfa_ext.TrainingError("diverged")

    before = record_of(root)
    monkeypatch.setattr(toy_algorithm.Replaying, "learn", fail)
    with pytest.raises(tfa_ext.TrainingError, match="diverged"):
        train(root, 999, gin_param={"load_environment.env_kwargs": {"pay": 1}})
    summary = json.loads((root / "summary.json").read_text())
    assert (summary["status"], summary["changes"], summary["best_eval_return"]) == ("failed", [], 7)
    assert record_of(root) | {root / "summary.json": 0} == before | {root / "summary.json": 0}


def test_a_first_attempt_that_took_no_step_leaves_no_trace(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(toy_algorithm.Replaying, "warm_up", lambda *_: 1 / 0)
        train(tmp_path, 64, rollout_length=8)
    assert train(tmp_path, 64).summary["changes"] == []
    assert run_files.read_settings(tmp_path)["train_eval.rollout_length"] == "16"


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n", b'\r\n{"env_steps": 9'])
def test_metrics_read_alike_after_an_editor_or_a_crash(tmp_path, ending, capsys):
    lines = b'\xef\xbb\xbf{"env_steps": 3}\r\n{"env_steps": 5}'
    (tmp_path / "metrics.jsonl").write_bytes(lines + ending)
    assert list(run_files.read_metrics(tmp_path)) == [{"env_steps": 3}, {"env_steps": 5}]
    assert not capsys.readouterr().err


def test_a_callbacks_stop_evaluates_the_last_policy(tmp_path):
    result = train(tmp_path, 10**6, callbacks=stop_at(192))
    assert (result.summary["eval_env_steps"], result.summary["best_eval_return"]) == (192, 7)
    assert [record.get("eval_return") for record in result.metrics] == [None, None, 7]


def test_a_run_that_a_lower_budget_finishes_logs_its_evaluation(tmp_path):
    first = train(tmp_path, 10**6, num_eval_episodes=0, callbacks=stop_at(192))
    result = train(tmp_path, 100)
    evaluation = {"eval_return": 7, "eval_length": 5}
    assert result.metrics == [*first.metrics[:2], first.metrics[2] | evaluation]
    assert tfa_ext.load(tmp_path).env_steps == 192 == result.summary["eval_env_steps"]


def test_schedules_go_on_from_the_checkpoint(tmp_path):
    train(tmp_path, 256, callbacks=stop_at(192))
    train(tmp_path, 592, num_parallel_environments=5, rollout_length=20, callbacks=stop_at(292))
    counters = Checkpoints(tmp_path / "checkpoints").latest().counters
    assert (counters.progress, counters.annealing) == (0.75 + 0.25 / 4, 0.25 * 3 / 4)


def test_only_a_rate_that_has_reached_zero_rises_again():
    counters, seen = Counters(), []
    for budget, rollouts in ((100, 2), (60, 2), (160, 2), (460, 1)):
        pace = Pace(counters, budget)
        for _ in range(rollouts):
            seen.append((pace.progress, pace.annealing))
            counters.env_steps += 20 if counters.env_steps < 60 else 50
            pace.note()
            if counters.env_steps >= budget:
                break
    expected = [(0, 1), (0.2, 0.8), (0.4, 0.6), (1, 100 / 160), (1, 50 / 160), (1, 300 / 460)]
    np.testing.assert_allclose(seen, expected)


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        (lambda record, _: record.update(note="text"), "cannot be logged"),
        (lambda record, _: record.update(pair=np.ones(2)), "cannot be logged"),
        (lambda record, _: record.update({3: 1.0}), "cannot be logged"),
        (lambda record, _: record.update(loss=0.5), "changed 'loss'"),
        (lambda record, _: 17, "returned 17"),
    ],
)
def test_what_a_callback_gives_is_never_dropped_or_guessed(callback, cause):
    with pytest.raises(tfa_ext.TrainingError, match=cause):
        callbacks.call_each([callback], {"loss": 2.0}, None)


def test_a_callback_may_give_tensors():
    record = {"loss": 2.0}
    given = [lambda record, _: record.update(a=tf.constant(3), b=None), lambda *_: np.True_]
    assert callbacks.call_each(given, record, None) and record == {"loss": 2.0, "a": 3.0}


@pytest.mark.parametrize(("backend", "is_another"), [("ale", False), ("envpool", True)])
def test_another_atari_emulator_is_no_other_task(backend, is_another):
    before, now = (Setup({"load_environment.backend": repr(x)}) for x in ("gymnasium", backend))
    difference = Difference(before, now)
    assert bool(difference.of_the_task) == bool(difference.of_the_scores) == is_another


def test_a_changed_task_finds_its_own_baseline_of_the_rewards(tmp_path):
    options = {"env_name": "Pendulum-v1", "use_rnd": False, "num_eval_episodes": 0, "num_epochs": 1}
    options |= {"num_parallel_environments": 2, "rollout_length": 16}
    baselines = []
    for steps, reward in ((32, 1000.0), (64, 1000.0), (96, 5.0)):
        clip = ("gymnasium.wrappers.ClipReward", {"min_reward": reward})
        bindings = {"load_environment.wrappers": [clip]}
        run = tfa_ext.train_eval(
            tmp_path, num_environment_steps=steps, gin_param=bindings, **options
        )
        baselines.append(float(run.agent.saved.centre[1]))
    assert baselines == [1000, 1000, 5]
