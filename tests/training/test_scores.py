"""A score is true, and the best policy is good. The runs set a table of values by a script."""

import functools
import threading

import gymnasium
import pytest
import tensorflow as tf
import toy_algorithm
from test_history import Paying, _toy_algorithm, paying, train  # noqa: F401

import tfa_ext
from tfa_ext.run_folder.checkpoints import Checkpoints, deserialize
from tfa_ext.training import evaluation
from tfa_ext.training.metrics import info_means

pytestmark = pytest.mark.usefixtures("_without_xla")
no_exports = pytest.mark.usefixtures("_once_without_exports")
RIGHT, LEFT = [[0.0, 1.0]] * 6, [[1.0, 0.0]] * 6


class Scripted(Paying):
    """Each episode pays the next of `script`."""

    script: list[float] = []

    def step(self, action):
        self.pay = self.script.pop(0) if self._cell == 4 else 0.0
        return super().step(action)


class Endless(Paying):
    def step(self, action):
        return 0, 1.0, False, False, {}


def learn_in_turn(monkeypatch, tables, after=lambda _: None):
    def learn(self, *_):
        self.agent.table.assign(tables.pop(0))
        after(len(tables))
        return {}

    monkeypatch.setattr(toy_algorithm.Replaying, "learn", learn)


@no_exports
@pytest.mark.parametrize(
    ("env_name", "rollout_length", "length"),
    [("Paying-v0", 1, 5), (paying(7.0), 1, 5), (Paying, 16, 5), (Endless, 16, 3)],
)
def test_only_an_episode_without_a_limit_is_cut(
    tmp_path, monkeypatch, env_name, rollout_length, length
):
    monkeypatch.setattr(evaluation, "_STEPS_WITHOUT_A_LIMIT", 3)
    result = train(tmp_path, 1, env_name=env_name, rollout_length=rollout_length)
    assert result.metrics[-1]["eval_length"] == length


def test_an_episode_that_reports_no_outcome_has_not_reached_it():
    ended = [{"is_success": 1.0, "won": 1.0, "miss": 0.5}, {"miss": 1.5}]
    assert info_means("", ended) == {"is_success": 0.5, "won": 1, "miss": 1}
    assert info_means("", [*ended, {}, {}]) == {"is_success": 0.25, "won": 0.25, "miss": 1}


@no_exports
@pytest.mark.parametrize(
    ("script", "step", "score"),
    [
        ([5, 90, 4, 1, 5, 1], 64, 5),  # the 90 was luck, and the first beats the last again
        ([5, 90, 6, 1, 6, 1], 128, 6),  # it holds up, and counts with its fresh score
        ([50, 2, 3, 3, 3], 192, 3),  # the first was luck, and is no better than the last
        ([5, 2, 8, 7], 192, 8),
    ],
)
def test_a_best_must_hold_up_on_fresh_episodes(tmp_path, monkeypatch, script, step, score):
    monkeypatch.setattr(Scripted, "script", [99, *script])  # the initial policy is never the best
    options = {"eval_env_name": lambda: Scripted(), "eval_interval_steps": 64}
    summary = train(tmp_path, 192, **options).summary
    assert (summary["best_eval_return"], Scripted.script) == (score, [])
    assert Checkpoints(tmp_path / "checkpoints").best().counters.env_steps == step


@no_exports
def test_a_lead_within_the_noise_does_not_keep_the_last_policy_out(tmp_path, monkeypatch):
    monkeypatch.setattr(Scripted, "script", [30, 30, 1, 1, *[0, 22, 0, 20] * 3])
    options = {"eval_env_name": lambda: Scripted(), "num_parallel_environments": 1}
    train(tmp_path, 32, num_eval_episodes=2, eval_interval_steps=16, **options)
    assert Checkpoints(tmp_path / "checkpoints").best().counters.env_steps == 32
    assert Scripted.script == []


@pytest.fixture
def _overlapping(monkeypatch):
    monkeypatch.setattr(evaluation, "runs_outside_python", lambda _: True)
    monkeypatch.setattr("tfa_ext.supervision.memory.limits.cpu_limit", lambda: 2)


@pytest.mark.usefixtures("_overlapping", "_once_without_exports")
def test_evaluations_that_follow_each_other_keep_no_checkpoint_out(tmp_path):
    train(tmp_path, 192, eval_interval_steps=64, checkpoint_interval_secs=0)
    saved = [deserialize(path).counters for path in sorted(tmp_path.glob("checkpoints/ckpt-*"))]
    assert [(x.env_steps, x.eval_env_steps) for x in saved] == [(64, 64), (128, 128), (192, 192)]


@pytest.mark.usefixtures("_overlapping")
def test_training_goes_on_while_an_earlier_policy_is_scored_and_kept(tmp_path, monkeypatch):
    has_trained_on = threading.Event()
    monkeypatch.setattr(evaluation, "_BRIEF_STEPS", 0)

    class Waiting(toy_algorithm.Corridor):
        def step(self, action):
            assert has_trained_on.wait(60)
            return super().step(action)

    learn_in_turn(monkeypatch, [LEFT, RIGHT, LEFT, LEFT], lambda n: n < 2 and has_trained_on.set())
    options = {"eval_interval_steps": 128, "max_eval_episode_steps": 9}
    result = train(tmp_path, 256, eval_env_name=lambda: Waiting(), **options)
    logged = [(each["env_steps"], each.get("eval_return")) for each in result.metrics]
    assert logged == [(64, None), (128, 7), (192, None), (256, 0)]
    best = tfa_ext.load(tmp_path, gin_param={"train_eval.eval_env_name": Paying})
    assert best.env_steps == 128 and best.agent.table.numpy().tolist() == RIGHT
    for name, action in (("best_policy", 1), ("policy", 0)):
        assert tf.saved_model.load(tmp_path / name).greedy([2]) == action
    assert result.agent.table.numpy().tolist() == LEFT


@no_exports
def test_an_edit_of_the_evaluations_task_starts_the_best_anew(tmp_path, monkeypatch):
    for steps, pay in ((64, 100.0), (128, 1.0)):
        spec = gymnasium.envs.registration.EnvSpec("HeldOut-v0", Paying, kwargs={"pay": pay})
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        summary = train(tmp_path, steps, eval_env_name=spec.id).summary
    assert summary["best_eval_return"] == 1 and (tmp_path / "earlier/until-64").is_dir()
    assert summary["changes"][0]["after"]["eval_task.env_kwargs.pay"] == "1.0"


@no_exports
def test_an_environment_that_allows_one_instance_is_evaluated_on_it(tmp_path):
    owners = []

    class Rig(Paying):
        def __init__(self):
            if owners:
                raise OSError("busy")
            owners.append(super().__init__())

        def close(self):
            owners.clear()

    with pytest.raises(tfa_ext.TrainingError, match="only one instance, set --num_parallel_env"):
        train(tmp_path, 16, env_name=Rig)
    options = {"env_name": Rig, "num_parallel_environments": 1}
    with pytest.raises(tfa_ext.ConfigError, match=r"(?s)Evaluation.*eval_on_training_env.*busy"):
        train(tmp_path, 16, **options)
    options |= {"eval_on_training_env": True, "eval_interval_steps": 16}
    records = train(tmp_path, 48, **options).metrics
    # A rollout ends within its third episode, which the evaluation must not join to the next.
    assert [(x["eval_return"], x["episodes"], x["episode_length"]) for x in records] == [
        (7, count, 5) for count in (2, 4, 6)
    ]
    given = {"train_eval.env_name": Rig}
    compared = tfa_ext.evaluate(tmp_path, tmp_path, baselines=["random"], gin_param=given)
    assert len(compared.means["return"]) == 3 and not owners
    with pytest.raises(tfa_ext.ConfigError, match="leave the eval_env_. settings unset"):
        train(tmp_path, 64, eval_env_kwargs={}, **options)


@no_exports
@pytest.mark.parametrize(("steps", "length"), [(199, None), (200, 5)])
def test_the_initial_policy_is_scored_if_that_takes_a_tenth_of_the_steps(tmp_path, steps, length):
    result = train(tmp_path, steps, num_eval_episodes=4)
    assert result.summary["initial_eval"].get("eval_length") == length
    assert result.metrics[0]["env_steps"] > 0


@no_exports
def test_a_run_keeps_its_initial_score_and_the_actions_of_its_last_evaluation(
    tmp_path, monkeypatch
):
    learn_in_turn(monkeypatch, [LEFT] * 7 + [RIGHT] * 2)
    options = {"env_name": "Corridor-v0", "num_eval_episodes": 3}
    train(tmp_path, 512, **options)
    summary = train(tmp_path, 576, **options).summary
    assert summary["initial_eval"] == {"eval_return": 0, "eval_length": 12}
    assert summary["eval_actions"] == {"action": {"low": -0.5, "high": 1.5, "counts": [0, 15]}}


class Succeeding(Paying):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": True}


@no_exports
def test_evaluate_prints_success_and_large_scores_in_full(tmp_path):
    given = {"train_eval.env_name": functools.partial(Succeeding, 1234567.0)}
    train(tmp_path, 64, env_name=given["train_eval.env_name"])
    said = str(tfa_ext.evaluate(tmp_path, num_eval_episodes=15, gin_param=given))
    assert "Mean is_success 1 (95% interval 0.74" in said
    assert "Mean return 1,234,567 (95% interval 1,234,567 to 1,234,567)" in said
