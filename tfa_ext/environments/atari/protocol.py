"""The rules under which an Atari game is played."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gin

from tfa_ext import errors

_STANDARD_SKIP = 4  # emulator frames for each agent step; Mnih et al. 2015
_STANDARD_CAP = 108_000  # emulator frames, or 30 minutes
_LARGEST_CAP = 2**31 - 2  # ALE counts frames in an int32
EMULATORS = ("console", "cuda", "ale")
"""The values of `load_environment.backend` that name one."""
_KWARGS = "load_environment.env_kwargs"
_IN_PROTOCOL = {
    "repeat_action_probability": "sticky_action_probability",
    "full_action_space": "full_action_space",
    "max_num_frames_per_episode": "max_episode_frames",
}


@gin.configurable(module="tfa_ext")
class AtariProtocol:
    """Changes to the rules of an Atari id. A lost life never ends an episode.

    Args:
        sticky_action_probability: The chance that an emulator frame repeats the previous action.
            None keeps the id's: 0.25 for `-v0` and `-v5`, and 0 for `-v4`.
        noop_max: Each episode starts with a random number of idle frames below this.
        max_episode_frames: Emulator frames after which an episode is truncated. None keeps the
            id's 108,000.
        full_action_space: Whether to offer all 18 actions. None keeps the id's minimal set.
        fire_on_reset: Whether to press FIRE once as each episode starts.
        life_loss_ends_return: Whether a lost life has a discount of 0, as a termination has. The
            game goes on, and scores are still of whole games.
    """

    def __init__(
        self,
        sticky_action_probability: float | None = None,
        noop_max: int = 30,
        max_episode_frames: int | None = None,
        full_action_space: bool | None = None,
        fire_on_reset: bool = False,
        life_loss_ends_return: bool = False,
    ) -> None:
        if sticky_action_probability is not None:
            setting = "AtariProtocol.sticky_action_probability"
            sticky_action_probability = errors.check_float(setting, sticky_action_probability, 0, 1)
        if max_episode_frames is not None:
            setting = "AtariProtocol.max_episode_frames"
            max_episode_frames = errors.check_int(setting, max_episode_frames)
        if full_action_space is not None:
            errors.check_bool("AtariProtocol.full_action_space", full_action_space)
        self.sticky_action_probability = sticky_action_probability
        self.noop_max = errors.check_int("AtariProtocol.noop_max", noop_max, 0)
        self.max_episode_frames = max_episode_frames
        self.full_action_space = full_action_space
        self.fire_on_reset = errors.check_bool("AtariProtocol.fire_on_reset", fire_on_reset)
        self.life_loss_ends_return = errors.check_bool(
            "AtariProtocol.life_loss_ends_return", life_loss_ends_return
        )


@dataclasses.dataclass(frozen=True)
class Rules:
    """The rules in force, once the id, its keyword arguments and the protocol are merged."""

    game: str
    frame_skip: int
    sticky_action_probability: float
    noop_max: int
    max_episode_frames: int
    full_action_space: bool
    fire_on_reset: bool
    life_loss_ends_return: bool
    other_kwargs: dict[str, Any]  # those that only a single emulator takes, such as `mode`

    def summary(self) -> str:
        """Says what the rules are."""
        parts = [
            f"frame skip {self.frame_skip}",
            f"sticky actions {self.sticky_action_probability:g}",
            f"up to {self.noop_max - 1} no-op starts" if self.noop_max > 1 else "no no-op starts",
            f"episodes capped at {self.max_episode_frames:,} frames",
        ]
        parts += ["all 18 actions"] if self.full_action_space else []
        parts += ["FIRE on reset"] if self.fire_on_reset else []
        parts += ["a lost life ends the return"] if self.life_loss_ends_return else []
        return ", ".join(parts)


def merge_rules(
    id_kwargs: Mapping[str, Any],
    env_kwargs: Mapping[str, Any],
    protocol: AtariProtocol,
    max_episode_steps: int | None,
) -> Rules:
    """Returns the rules: the protocol overrides `env_kwargs`, which override the id's."""
    kwargs = {**id_kwargs, **env_kwargs}
    skip = kwargs.pop("frameskip", _STANDARD_SKIP)
    # NoFrameskip ids leave the skipping to us, and the native path has no random skip.
    if isinstance(skip, tuple | list) or (skip == 1 and "frameskip" not in env_kwargs):
        skip = _STANDARD_SKIP
    sticky = kwargs.pop("repeat_action_probability", 0.25)
    full = kwargs.pop("full_action_space", False)
    cap = kwargs.pop("max_num_frames_per_episode", None) or _STANDARD_CAP
    try:
        skip = errors.check_int("frameskip", skip)
        sticky = errors.check_float("repeat_action_probability", sticky, 0, 1)
        full = errors.check_bool("full_action_space", full)
        cap = errors.check_int("max_num_frames_per_episode", cap)
    except errors.ConfigError as error:
        raise errors.ConfigError(str(error), _KWARGS) from None
    if protocol.sticky_action_probability is not None:
        sticky = protocol.sticky_action_probability
    caps = [protocol.max_episode_frames, max_episode_steps and max_episode_steps * skip]
    return Rules(
        game=kwargs.pop("game"),
        frame_skip=skip,
        sticky_action_probability=sticky,
        noop_max=protocol.noop_max,
        max_episode_frames=min(min(filter(None, caps), default=cap), _LARGEST_CAP),
        full_action_space=full
        if protocol.full_action_space is None
        else protocol.full_action_space,
        fire_on_reset=protocol.fire_on_reset,
        life_loss_ends_return=protocol.life_loss_ends_return,
        other_kwargs=kwargs,
    )


def refuse_console(emulator: str, why: str) -> errors.ConfigError:
    setting = "load_environment.backend"
    return errors.ConfigError(
        f"{setting} = {emulator!r} cannot play this: {why}. Remove it.", setting
    )


def refuse_overruled(env_kwargs: Mapping[str, Any], rules: Rules) -> None:
    """Refuses a keyword argument that the rules do not follow."""
    if isinstance(skip := env_kwargs.get("frameskip"), tuple | list):
        wanted = f"one frameskip, since a random one such as {skip} is not supported"
        raise errors.refuse(_KWARGS, dict(env_kwargs), wanted)
    for key, name in _IN_PROTOCOL.items():
        if env_kwargs.get(key) not in (None, getattr(rules, name)):
            raise errors.ConfigError(
                f"{_KWARGS} sets {key} to {env_kwargs[key]}, but another setting makes it "
                f"{getattr(rules, name)}. Remove the key, and set AtariProtocol.{name} instead.",
                _KWARGS,
                f"AtariProtocol.{name}",
            )
