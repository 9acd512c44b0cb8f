"""A run says why it is not learning, once, and a healthy one says nothing."""

import html
import json

import numpy as np
import pytest
import tensorflow as tf
from commands import TINY_NETWORK
from rollouts import random_outcomes
from tf_agents.specs import BoundedTensorSpec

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


def diagnose(
    changes, reward=OUTCOMES.reward, gain=0.0, action=None, growth=0, paid_until=60, **options
):
    """Of a made-up run, whose noisy return rises by `gain` in the records `rises`."""
    counters, workers = Counters(), Workers(tf.distribute.get_strategy())
    count, rises = options.get("records", 60), options.get("rises", range(2, 61))
    rng, offset = np.random.default_rng(options.get("seed", 0)), options.get("offset", 0.0)
    action = np.zeros((3, 9), np.int32) if action is None else action
    spec = BoundedTensorSpec([], action.dtype, -1, 1)
    searches = options.get("searches", {})  # the steps of those before some records
    budget = 5000 * count + sum(searches.values())
    diagnoser = Diagnoser(counters, budget, SETTINGS, spec, workers)
    for number in range(1, count + 1):
        counters.search_steps += searches.get(number, 0)
        counters.env_steps, counters.episodes = 5000 * number + counters.search_steps, 100 * number
        counters.recent_returns = list(gain * (number in rises) + offset + rng.random(100))
        counters.best_episode_return = options.get("best")
        record = {"env_steps": counters.env_steps, "coverage": 500 + growth * number}
        paid = np.float32(reward * float(number <= paid_until) + offset)
        diagnoser.hear(OUTCOMES._replace(reward=paid, action=action, discount=tf.ones([3, 9])))
        diagnoser.examine(HEALTHY | record | (changes if number > 1 else {}), number == count)
    return counters.diagnoses


def kinds(*arguments, **options):
    return [each["kind"] for each in diagnose(*arguments, **options)]


@pytest.mark.parametrize(
    ("changes", "kind", "setting"),
    [
        ({"bonus_scaled": 6e-7}, "bonus_faded", "RndBonus.scale_memory"),
        ({"bonus_share": 0.99}, "bonus_drowns_reward", "RndBonus.coefficient"),
        ({"entropy": 1e-3, "kl": 0.0}, "entropy_collapsed", "RndPpoAgent.entropy_coefficient"),
        ({"kl": 1e-9, "explained_variance_extrinsic": 0.0}, "policy_still", "Adam.learning_rate"),
        ({"kl": 4.0, "entropy": 1e-3}, "steps_too_large", "Adam.learning_rate"),
        ({"explained_variance_extrinsic": 0.0}, "critic_explains_nothing", "RndPpoAgent.use_rnns"),
    ],
)
def test_each_trouble_is_named_once_with_a_setting(changes, kind, setting, capsys):
    (found,) = diagnose(changes)
    assert (found["kind"], found["setting"], found["env_steps"]) == (kind, setting, 105_000)
    assert setting in found["message"] and capsys.readouterr().err.count(found["message"]) == 1


def test_the_steps_of_a_search_do_not_count_as_training():
    long, searches = {"records": 130}, {1: 1_000_000, 7: 900_000}
    for changes, reward in (({}, tf.zeros([3, 9])), ({"bonus_share": 0.99}, OUTCOMES.reward)):
        later = [
            each | {"env_steps": each["env_steps"] + 1_900_000}
            for each in diagnose(changes, reward, **long)
        ]
        assert later and diagnose(changes, reward, searches=searches, **long) == later


def test_a_solved_task_and_a_slow_start_are_no_trouble():
    assert diagnose(AT_REST, gain=1.0) == diagnose(AT_REST, gain=1.0, rises=range(55, 61)) == []


@pytest.mark.parametrize("offset", [0.0, -1.0, 10.0])
def test_a_run_that_ends_where_it_began_is_diagnosed_however_short_and_noisy(offset):
    for seed in range(10):
        assert kinds({}, records=4, seed=seed, offset=offset) == ["no_progress"]
    assert kinds({}, gain=1.0, rises=range(2, 4), records=4, offset=offset) == ["relapsed"]
    assert kinds({}, gain=0.3, records=4, offset=offset) == []
    assert kinds({}, tf.zeros([3, 9]), records=4, offset=offset) == ["no_reward"]


@pytest.mark.parametrize("offset", [0.0, 10.0])
def test_learning_to_save_effort_is_not_learning_the_task(offset):
    action = np.random.default_rng(0).normal(size=(3, 9)).astype(np.float32)
    played, options = action.clip(-1, 1), {"gain": 1.0, "records": 4, "offset": offset}
    (found,) = diagnose({}, -0.1 * played**2, action=action, **options)
    assert "No reward has been seen yet beyond the cost of acting" in found["message"]
    assert diagnose({}, -((played - 0.5) ** 2), action=action, **options) == []


def test_a_frozen_agent_that_logs_no_kl_is_known_by_its_weights():
    for change, kind in ((0.0, "policy_still"), (0.1, "no_progress")):
        counters, weights = Counters(env_steps=10_000), [tf.Variable([1.0, 2.0])]
        parts = (tf.TensorSpec([], tf.int32), Workers(tf.distribute.get_strategy()), weights)
        diagnoser = Diagnoser(counters, 10_000, SETTINGS, *parts)
        weights[0].assign_add([change, 0.0])
        diagnoser.hear(OUTCOMES._replace(action=tf.zeros([3, 9], tf.int32)))
        diagnoser.examine({"env_steps": 10_000}, is_last=True)
        assert [each["kind"] for each in counters.diagnoses] == [kind]


@pytest.mark.parametrize(
    ("cost", "options", "words"),
    [
        (0.0, {"growth": 10}, "still being found. Try a higher train_eval.num_environment_steps"),
        (-1.0, {}, "no new states are being found. Try a higher RndBonus.breadth"),
        (
            0.0,
            {"action": np.zeros((3, 9), np.float32)},
            "Try a higher load_environment.action_repeat",
        ),
    ],
)
def test_a_run_without_rewards_says_whether_it_still_finds_anything(cost, options, words):
    (found,) = diagnose({}, tf.fill([3, 9], cost), **options)
    assert (found["kind"], found["env_steps"]) == ("no_reward", 270_000)
    assert words in found["message"]


def test_a_reward_that_is_lost_again_is_named_unless_the_episodes_are_at_their_best():
    (found,) = diagnose({}, gain=1.0, best=3.0, paid_until=3)
    assert (found["kind"], found["env_steps"]) == ("no_reward", 270_000)
    assert "No reward has been seen in the last 100,000 steps" in found["message"]
    assert diagnose({}, gain=1.0, best=3.0, paid_until=45) == []
    assert diagnose({}, gain=1.0, best=1.0, paid_until=3) == []


@pytest.mark.usefixtures("_once_without_exports")
def test_it_reaches_the_summary_and_the_report_and_a_resumed_run_does_not_repeat_it(
    tmp_path, capsys
):
    options = {"env_name": "MountainCar-v0", "use_rnd": False, "num_eval_episodes": 0}
    bindings = [*TINY_NETWORK, "load_environment.max_episode_steps = 20"]
    for steps in (12_000, 14_000):
        tfa_ext.train_eval(tmp_path, num_environment_steps=steps, gin_param=bindings, **options)
    (found,) = json.loads((tmp_path / "summary.json").read_text())["diagnoses"]
    assert "nothing rewards exploring. Try RndPpoAgent.bonus = @RndBonus()" in found["message"]
    assert capsys.readouterr().err.count("Diagnosis") == 1
    with pytest.raises(SystemExit) as end:
        main(["report", str(tmp_path), f"--output={tmp_path}/report.html"])
    assert not end.value.code
    assert found["message"] in html.unescape((tmp_path / "report.html").read_text())
