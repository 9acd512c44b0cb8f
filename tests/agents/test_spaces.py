"""Both agents on mixed observations, several choices at once, and action masks."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfa_ext


class Mixed(gymnasium.Env):
    """Pays for repeating a `Discrete` cue, and for a choice that a mask sometimes forbids."""

    observation_space = spaces.Dict(
        grid=spaces.Box(0, 255, (7, 7, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2,))]),
        mission=spaces.Text(5),
        action_mask=spaces.MultiBinary(5),
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[5, -1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self._allowed or action[1] == -1, "a masked action was chosen"
        reward = float(action[0] == self._cue) + float(action[1] == 0 or not self._allowed)
        return self._observe(), reward, False, False, {}

    def _observe(self):
        self._cue, self._allowed = self.np_random.integers(5, 8), self.np_random.integers(2)
        return {
            "grid": np.full((7, 7, 3), 4, np.uint8),
            "pair": (self._cue, self.np_random.uniform(-1, 1, 2).astype(np.float32)),
            "mission": "go",
            "action_mask": np.array([1, 1, 1, 1, self._allowed], np.int8),
        }


@pytest.mark.parametrize("algorithm", ["rnd", "acktr"])
def test_both_agents_solve_a_mixed_task(tmp_path, algorithm):
    result = tfa_ext.train_eval(
        tmp_path,
        algorithm=algorithm,
        env_name=Mixed,
        gin_param={"load_environment.max_episode_steps": 10},
        num_environment_steps=12000,
    )
    assert result.summary["eval_return"] == 20
    with pytest.raises(tfa_ext.ConfigError, match="was given a Python object"):
        tfa_ext.train_eval(gin_file=tmp_path / "operative_config.gin")


@pytest.mark.parametrize(("use_rnns", "low", "high"), [(True, 1.0, 1.0), (False, -0.3, 0.3)])
def test_only_the_gru_remembers_a_cue(tmp_path, use_rnns, low, high):
    result = tfa_ext.train_eval(
        tmp_path,
        env_name="HiddenCue-v0",
        use_rnd=False,
        use_rnns=use_rnns,
        rollout_length=24,
        num_environment_steps=12000,
        num_eval_episodes=200,
        gin_param=["RndPpoAgent.num_minibatches = 2", "Adam.learning_rate = 3e-3"],
    )
    assert low <= result.summary["eval_return"] <= high
