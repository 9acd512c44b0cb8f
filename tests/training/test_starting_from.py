"""`init_from` gives weights the meaning that they had, or refuses."""

import gymnasium
import pytest
from gymnasium import spaces

import tfa_ext

pytestmark = pytest.mark.usefixtures("_without_xla", "_without_exports")
TINY = {"use_rnd": False, "num_parallel_environments": 2, "rollout_length": 8, "num_epochs": 1}


def task(sizes, action="push"):
    class Task(gymnasium.Env):
        observation_space = spaces.Dict({k: spaces.Box(0, 1, (n,)) for k, n in sizes.items()})
        action_space = spaces.Dict({action: spaces.Discrete(2)})

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, {}

    return Task


class Unchanged(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation


@pytest.fixture(scope="module")
def source(tmp_path_factory, _without_xla, _without_exports):
    given = {"load_environment.action_repeat": 3, "load_environment.wrappers": [Unchanged]}
    options = TINY | {"num_environment_steps": 1, "num_eval_episodes": 0, "gin_param": given}
    root = tmp_path_factory.mktemp("source")
    return tfa_ext.train_eval(root, env_name=task({"place": 1, "wind": 2}), **options).root_dir


def start(source, env_name, given="load_environment.wrappers = []"):
    tfa_ext.train_eval(env_name=env_name, init_from=source, dry_run=True, gin_param=given, **TINY)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (task({"place": 1, "breeze": 2}), r"this run's are observation\['breeze'\]"),
        (task({"place": 2, "wind": 1}), r"this run's are observation\['place'\] of shape \(2,\)"),
        (task({"place": 1, "wind": 2}, "pull"), r"this run's are action\['pull'\]"),
    ],
)
def test_other_fields_are_refused_though_the_shapes_fit(source, other, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        start(source, other)


def test_the_repeat_comes_along_and_a_wrapper_is_not_dropped_unasked(source, capsys):
    same = task({"wind": 2, "place": 1})
    with pytest.raises(tfa_ext.ConfigError, match="through Unchanged"):
        start(source, same, ())
    start(source, same)
    assert "held for 3 of its steps" in capsys.readouterr().out
