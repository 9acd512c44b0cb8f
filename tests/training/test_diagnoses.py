"""A run says why it is not learning, once, and a healthy one says nothing."""

import json

import numpy as np
import pytest
import tensorflow as tf
from commands import TINY_NETWORK
from rollouts import random_outcomes

import tfa_ext
from tfa_ext.cli import main
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.training.chief import Workers
from tfa_ext.training.diagnoses import Diagnoser

SETTINGS = dict.fromkeys(
    (
        *("RndBonus.learning_rate", "Adam.learning_rate", "RndBonus.coefficient"),
        *("RndBonus.scale_memory", "RndBonus.breadth", "RndBonus.new_parts", "RndPpoAgent.bonus"),
        *("RndPpoAgent.entropy_coefficient", "RndPpoAgent.use_rnns"),
        *("load_environment.action_repeat", "train_eval.num_environment_steps"),
    ),
    "None",
)
HEALTHY = {
    "coverage": 500,
    "bonus_scaled": 0.01,
    "bonus_share": 0.3,
    "entropy": 0.6,
    "kl": 0.01,
    "explained_variance_extrinsic": 0.5,
}
AT_REST = {"bonus_scaled": 0.0, "entropy": 0.0, "kl": 0.0, "explained_variance_extrinsic": -1.0}
OUTCOMES = random_outcomes(np.random.default_rng(0), 3, 9)


def diagnose(changes, reward=OUTCOMES.reward, gain=0.0, dtype=tf.int32, growth=0, paid_until=60):
    """Of a made-up run, whose return rises by `gain` after its first record."""
    counters, workers = Counters(), Workers(tf.distribute.get_strategy())
    diagnoser = Diagnoser(counters, 300_000, SETTINGS, tf.TensorSpec([], dtype), workers)
    for number in range(1, 61):
        counters.env_steps, counters.episodes = 5000 * number, 50 * number
        counters.recent_returns = [gain * (number > 1) + each % 2 for each in range(50)]
        record = {"env_steps": counters.env_steps, "episode_return": 0.5 + gain * (number > 1)}
        record |= HEALTHY | {"coverage": 500 + growth * number} | (changes if number > 1 else {})
        paid = reward * float(number <= paid_until)
        diagnoser.hear(OUTCOMES._replace(reward=paid, discount=tf.ones([3, 9])))
        diagnoser.examine(record)
    return counters.diagnoses


@pytest.mark.parametrize(
    ("changes", "kind", "setting"),
    [
        ({"bonus_scaled": 6e-7}, "bonus_faded", "RndBonus.scale_memory"),
        ({"bonus_share": 0.99}, "bonus_drowns_reward", "RndBonus.coefficient"),
        ({"entropy": 1e-3, "kl": 0.0}, "entropy_collapsed", "RndPpoAgent.entropy_coefficient"),
        ({"kl": 1e-9}, "policy_still", "Adam.learning_rate"),
        ({"explained_variance_extrinsic": 0.0}, "critic_explains_nothing", "RndPpoAgent.use_rnns"),
    ],
)
def test_each_trouble_is_named_once_with_a_setting(changes, kind, setting, capsys):
    (found,) = diagnose(changes)
    assert (found["kind"], found["setting"], found["env_steps"]) == (kind, setting, 105_000)
    assert setting in found["message"] and capsys.readouterr().err.count(found["message"]) == 1


def test_a_solved_task_and_a_slow_start_are_no_trouble():
    assert diagnose(AT_REST, gain=1.0) == diagnose({}) == []


@pytest.mark.parametrize(
    ("cost", "options", "words"),
    [
        (0.0, {"growth": 10}, "still being found. Try a higher train_eval.num_environment_steps"),
        (-1.0, {}, "no new states are being found. Try a higher RndBonus.breadth"),
        (0.0, {"dtype": tf.float32}, "Try a higher load_environment.action_repeat"),
    ],
)
def test_a_run_without_rewards_says_whether_it_still_finds_anything(cost, options, words):
    (found,) = diagnose({}, tf.fill([3, 9], cost), **options)
    assert (found["kind"], found["env_steps"]) == ("no_reward", 270_000)
    assert words in found["message"]


def test_a_reward_that_is_lost_again_is_named_unless_the_episodes_are_at_their_best():
    (found,) = diagnose({"best_episode_return": 2.0}, paid_until=3)
    assert (found["kind"], found["env_steps"]) == ("no_reward", 270_000)
    assert "No reward has been seen in the last 100,000 steps" in found["message"]
    assert diagnose({"best_episode_return": 2.0}, paid_until=45) == []
    assert diagnose({"best_episode_return": 1.0}, paid_until=3) == []


@pytest.mark.usefixtures("_once_without_exports")
def test_it_reaches_the_summary_and_the_report_and_a_resumed_run_does_not_repeat_it(
    tmp_path, capsys
):
    options = {"env_name": "MountainCar-v0", "use_rnd": False, "num_eval_episodes": 0}
    bindings = [*TINY_NETWORK, "load_environment.max_episode_steps = 20"]
    for steps in (12_000, 14_000):
        tfa_ext.train_eval(tmp_path, num_environment_steps=steps, gin_param=bindings, **options)
    (found,) = json.loads((tmp_path / "summary.json").read_text())["diagnoses"]
    assert "nothing pays for exploring. Try RndPpoAgent.bonus = @RndBonus()" in found["message"]
    assert capsys.readouterr().err.count("Diagnosis") == 1
    with pytest.raises(SystemExit) as end:
        main(["report", str(tmp_path), f"--output={tmp_path}/report.html"])
    assert not end.value.code and found["message"] in (tmp_path / "report.html").read_text()
