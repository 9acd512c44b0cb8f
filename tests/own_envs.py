"""Environments of the kinds that users bring: batched ones, and ones with nested actions."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, utils

LIMIT = 6
PLACE = spaces.Box(-9, 9, (2,), np.float32)


class Walk(gymnasium.Env):
    """Ends at the third cell to the right, or at the time limit. A wall bars the way left of 0."""

    observation_space, action_space = PLACE, spaces.Discrete(3)

    def __init__(self, goal=3):
        self._goal = goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = np.zeros(2, np.float32)
        return self._state.copy(), {"action_mask": np.int8([0, 1, 1])}

    def step(self, action):
        self._state += action - 1, 1
        place, steps = self._state
        info = {"action_mask": np.int8([place > 0, 1, 1]), "is_success": place == self._goal}
        info |= {"at": {"place": place}, "note": "text"}
        return self._state.copy(), 0.5 * place, place == self._goal, steps == LIMIT, info


class Walks(VectorEnv):
    """`Walk` in NumPy. It writes over the arrays that it has returned."""

    single_observation_space, single_action_space = PLACE, spaces.Discrete(3)
    steps_by_size = []

    def __init__(
        self, num_envs, mode="NextStep", reads_mask=True, says=None, max_episode_steps=LIMIT
    ):
        self.num_envs, self._mode, self._reads_mask = num_envs, AutoresetMode(mode), reads_mask
        self.metadata = {"autoreset_mode": AutoresetMode(says or mode)}
        self.observation_space = utils.batch_space(PLACE, num_envs)
        self.action_space = utils.batch_space(self.single_action_space, num_envs)
        self._state, self._done = np.zeros((num_envs, 2), np.float32), np.zeros(num_envs, bool)
        self._limit = max_episode_steps

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("reset_mask", slice(None)) if self._reads_mask else slice(None)
        self._state[rows], self._done[rows] = 0, False
        return self._state, self._info()

    def step(self, actions):
        assert self._mode == AutoresetMode.NEXT_STEP or not self._done.any()
        self.steps_by_size.append(self.num_envs)
        self._state += np.stack([actions - 1, np.ones(self.num_envs)], 1)
        self._state[self._done] = 0
        place, steps = self._state.T.copy()
        terminated, truncated, info = place == 3, steps == self._limit, self._info()
        self._done = terminated | truncated
        if self._mode == AutoresetMode.SAME_STEP:
            final = {"final_obs": self._state.copy(), "final_info": info}
            final |= {"_final_obs": self._done, "_final_info": self._done}
            self._state[self._done], self._done = 0, np.zeros(self.num_envs, bool)
            info = self._info() | final
        return self._state, 0.5 * place, terminated, truncated, info

    def _info(self):
        place = self._state[:, 0].copy()
        masks = np.int8(np.stack([place > 0, place > -99, place > -99], 1))
        return {"action_mask": masks, "is_success": place == 3, "at": {"place": place}}


class Aim(gymnasium.Env):
    """One step, which pays for naming the cue, and for a force that matches it."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        [
            ("tool", spaces.Discrete(3, start=5)),
            ("force", spaces.Box(-2, 2, (2,), np.float64)),
            ("also", spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ())])),
        ]
    )

    def __init__(self, mask="nested"):
        self._mask = {
            "nested": {"tool": np.int8([1, 0, 1]), "also": (np.int8([1, 1, 0, 1]), None)},
            "flat": np.int8([1, 0, 1, 1, 1, 0, 1]),
        }[mask]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(2))
        return self._cue, {"action_mask": self._mask}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["tool"] != 6 and action["also"][0][1] == 1, action
        is_right = action["tool"] == 5 + 2 * self._cue
        miss = np.abs(action["force"] - (2 * self._cue - 1)).mean()
        return self._cue, is_right - miss, True, False, {"is_success": is_right, "miss": miss}


class Generated(gymnasium.Env):
    """Draws from every generator that it can reach. It has each of the `traits` that is named."""

    def __init__(self, traits):
        self._traits, self._level, self._time = traits, self.np_random.random(), 0
        self.action_space = spaces.MultiDiscrete([2, 3])
        self.observation_space = spaces.Dict(
            drawn=spaces.Box(0, 1, (3,), np.float64), note=spaces.Text(30), cue=spaces.Discrete(2)
        )
        if "picture" in traits:
            self.observation_space = spaces.Box(0, 255, (36, 40), np.uint8)
        if "method" in traits:
            self.action_masks = self._mask

    def reset(self, *, seed=None, options=None):  # it does not pass the seed on
        self._time = 0
        return self._observe(), {"action_mask": self._mask()} if "info" in self._traits else {}

    def step(self, action):
        self._time += 1
        info = {"luck": self.np_random.random()}
        if "info" in self._traits or ("late mask" in self._traits and self._time == 2):
            info["action_mask"] = self._mask()
        reward = float(action @ [1, 2]) if "nan" not in self._traits or self._time < 2 else np.nan
        return self._observe(), reward, self.np_random.random() < 0.2, self._time == 4, info

    def _mask(self):
        return np.int8([1, 1, 1, *self.np_random.integers(2, size=2)])

    def _observe(self):
        seen = self.observation_space.sample()
        if "picture" not in self._traits:
            seen["drawn"][0] = self._level
            seen["drawn"][1] += 2e9 * ("far" in self._traits)
            seen["note"] = str(self._level) if "text" in self._traits else "hello"
        return seen


gymnasium.register("Walk-v0", Walk, vector_entry_point=Walks)
gymnasium.register("Walks-v0", vector_entry_point=Walks, max_episode_steps=LIMIT)
gymnasium.register("Mismatched-v0", Aim, vector_entry_point=Walks)
gymnasium.register("PlainWalk-v0", Walk)
gymnasium.register("Aim-v0", Aim)
