"""A route: a seed, and the actions that lead from that seed's start to the rewards."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from zipfile import BadZipFile

import numpy as np

from tfa_ext import errors
from tfa_ext.environments import source
from tfa_ext.environments.simulator import Sampler, Simulators, play_at_random, step
from tfa_ext.exploration.count import fence_of

SETTING = "train_eval.route"
_LONGEST, _SAMPLED_STEPS = 2**14, 256


def horizon(simulators: Simulators) -> int:
    """The most steps that a route may have."""
    definition = simulators.definition
    limit = definition.max_episode_steps or getattr(definition.origin, "max_episode_steps", None)
    return min(_LONGEST, -(-(limit or _LONGEST) // definition.action_repeat))


class Rewards(NamedTuple):
    """What random play shows of a task's rewards."""

    usual: float  # their median if that is a cost, and else 0
    fence: float  # a reward above it is unusually high

    @classmethod
    def of(cls, simulators: Simulators) -> "Rewards":
        with contextlib.closing(simulators.open([1, 2])) as simulator:
            sampler = Sampler(simulator.layout, np.random.default_rng(0))
            played, _ = play_at_random(simulator, sampler, simulator.reset(), _SAMPLED_STEPS)
        rewards = np.concatenate([x.reward[x.step_type != source.FIRST] for x in played])
        return cls(min(0.0, float(np.median(rewards))), fence_of(rewards))

    def excess(self, rewards: np.ndarray) -> np.ndarray:
        """Of each unusually high reward over the usual one, and 0 for the others."""
        return (rewards - self.usual) * (rewards > self.fence)


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The fields are the arrays of its file. A demonstration needs no `rewards`."""

    seed: int
    actions: np.ndarray
    rewards: np.ndarray | None = None

    @classmethod
    def read(cls, path: Path, simulators: Simulators) -> "Route":
        """Refuses a file that does not fit the environment's actions."""
        try:
            with open(path, "rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file))
            route = cls(arrays["seed"].item(), arrays["actions"], arrays.get("rewards"))
        except (OSError, BadZipFile, KeyError, ValueError) as error:
            raise errors.ConfigError(
                f"{path} cannot be read as a route: {error!r}. Give a search's route.npz, or a "
                "file from np.savez(path, seed=seed, actions=actions).",
                SETTING,
            ) from error
        errors.check_int(f"The seed in {path}", route.seed, 0)
        kind, actions = Sampler(simulators.info.layout, np.random.default_rng()), route.actions
        if (
            actions.shape[1:] != kind.shape
            or not 0 < actions.size <= horizon(simulators) * len(kind.low)
            or actions.dtype.kind not in "biuf"
            or not ((flat := actions.reshape(len(actions), -1)) >= kind.low).all()
            or not (flat <= kind.high).all()
            or (flat[:, ~kind.is_amount] % 1).any()
        ):
            raise errors.ConfigError(
                f"The actions in {path}, which are {actions.dtype} of shape {actions.shape}, do "
                f"not fit {simulators.info.env_id}. It takes 1 to {horizon(simulators):,} actions "
                f"of shape {kind.shape}, from {kind.low.tolist()} to {kind.high.tolist()}.",
                SETTING,
            )
        return dataclasses.replace(route, actions=actions.astype(kind.dtype))

    def write(self, file: BinaryIO) -> None:
        np.savez_compressed(file, **{k: x for k, x in vars(self).items() if x is not None})

    def replay(
        self, simulators: Simulators, films: bool = False
    ) -> Iterator[tuple[Any, source.Steps]]:
        """Yields a simulator of one row and its time step: at the start, and after each action."""
        with contextlib.closing(simulators.open([self.seed], films)) as simulator:
            steps = simulator.reset()
            sampler = Sampler(simulator.layout, np.random.default_rng(0))
            for t, action in enumerate(self.actions[:, None]):
                yield simulator, steps
                if steps.step_type[0] == source.LAST:
                    raise _astray(f"its episode ends after {t} of {len(self.actions)} actions")
                if sampler.has_mask and (sampler.draw(steps.frames, action, 1.0) != action).any():
                    raise _astray(f"its action {t} is masked")
                steps = step(simulator, action)
                if self.rewards is not None and list(self.rewards[t : t + 1]) != [steps.reward[0]]:
                    raise _astray(f"its action {t} earns {steps.reward[0]:g}, unlike the file's")
            yield simulator, steps


def _astray(what: str) -> errors.ConfigError:
    return errors.ConfigError(
        f"The route does not repeat here: {what}. Use the environment, the settings and on Atari "
        "the emulator that it was made with.",
        SETTING,
    )
