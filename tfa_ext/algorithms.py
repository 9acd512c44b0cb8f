"""The algorithms that a run can use. Loads no TensorFlow, so the command line reads it at once."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple


class Flag(NamedTuple):
    """A flag of a training command. It sets the `train_eval` setting of its name."""

    kind: Literal["text", "texts", "count", "switch"]
    help: str
    stands_for: str | None = None  # the gin name that the setting is another name for


class Entry(NamedTuple):
    """One algorithm. Code is named as `module:name`, and imported when a run needs it."""

    help: str
    agent: str  # the agent's class, which takes (time_step_spec, action_spec)
    builder: str  # makes the `Algorithm` from the agent
    presets: str  # the folder with a default preset for each kind of environment
    flags: Mapping[str, Flag] = {}
    has_minigrid_preset: bool = False  # else a maze takes that for discrete actions
    title: Callable[[Mapping[str, str]], str] | None = None  # in a report, from a run's settings
    is_discrete_only: bool = False  # then it has no preset for continuous actions
    switches: Mapping[str, str] = {}  # the setting whose part each switch turns off
    # For a setting that chooses a part: the starts of the names that only some choices use. A part
    # that is chosen by `@name` needs no entry.
    parts: Mapping[str, tuple[str, ...]] = {}

    @property
    def agent_name(self) -> str:
        return self.agent.rpartition(":")[2]

    def default_preset(self, kind: str) -> str | None:
        """None for actions that the agent refuses, by its name."""
        is_refused = kind == "continuous" and self.is_discrete_only
        return None if is_refused else f"{self.presets}/{kind}.gin"


def _ppo_title(settings: Mapping[str, str]) -> str:
    if settings.get("RndPpoAgent.use_rnd") == "False":
        return "PPO"
    if _class_in(settings.get("RndPpoAgent.bonus", "None")) in ("None", "RndBonus"):
        return "RND-PPO" + _which_rnd(settings)
    return _with_bonus("PPO", "RndPpoAgent", settings)


def _acktr_title(settings: Mapping[str, str]) -> str:
    base = "ACKTR" if any(name.startswith("Kfac.") for name in settings) else "A2C"
    return _with_bonus(base, "AcktrAgent", settings)


def _with_bonus(title: str, agent: str, settings: Mapping[str, str]) -> str:
    bonus = _class_in(settings.get(f"{agent}.bonus", "None"))
    which = _which_rnd(settings) if bonus == "RndBonus" else ""
    return title if bonus == "None" else f"{title} + {bonus}{which}"


def _which_rnd(settings: Mapping[str, str]) -> str:
    if settings.get("RndBonus.use_error") == "False":
        return " (the count alone)"
    return "" if settings.get("RndBonus.new_parts") == "True" else " (the paper's bonus)"


def _class_in(binding: str) -> str:
    return "own bonus" if binding.startswith("%") else re.sub(r"^@(.*\.)?|\(\)$", "", binding)


_BONUS = ("RndBonus.", "FirstVisitBonus.")  # the default bonus, and what NovelD is made of

_OF_A_ROUTE = {
    "search_steps": Flag("count", "Search with saved states first, and learn the route found."),
    "route": Flag("text", "Learn this route.npz, or a demonstration, with saved states."),
}

TABLE = {
    "rnd": Entry(
        "train RND-PPO, or plain PPO with --nouse_rnd",
        "tfa_ext.agents.rnd_ppo:RndPpoAgent",
        "tfa_ext.agents.on_policy:OnPolicy",
        "rnd",
        {
            "num_epochs": Flag("count", "Passes over each rollout.", "RndPpoAgent.num_epochs"),
            "use_rnd": Flag(
                "switch", "On by default. --nouse_rnd is plain PPO.", "RndPpoAgent.use_rnd"
            ),
            "use_rnns": Flag("switch", "Give the policy a GRU.", "RndPpoAgent.use_rnns"),
            **_OF_A_ROUTE,
        },
        has_minigrid_preset=True,
        title=_ppo_title,
        switches={"RndPpoAgent.use_rnd": "RndPpoAgent.bonus"},
        parts={
            "RndPpoAgent.bonus": (*_BONUS, "RndPpoAgent.bonus_schedule"),
            "RndPpoAgent.network": ("ActorCriticNetwork.",),
            "RndPpoAgent.optimizer": ("Adam.", "Kfac."),
        },
    ),
    "acktr": Entry(
        "train ACKTR, or A2C",
        "tfa_ext.agents.acktr:AcktrAgent",
        "tfa_ext.agents.on_policy:OnPolicy",
        "acktr",
        {
            "use_rnns": Flag("switch", "Give the policy a GRU.", "AcktrAgent.use_rnns"),
            **_OF_A_ROUTE,
        },
        title=_acktr_title,
        parts={
            "AcktrAgent.bonus": (*_BONUS, "AcktrAgent.bonus_schedule"),
            "AcktrAgent.network": ("ActorCriticNetwork.",),
            "AcktrAgent.optimizer": (
                "Kfac.",
                "AcktrAgent.fisher_samples",
                "AcktrAgent.value_fisher_scale",
                "AcktrAgent.critic_",
            ),
        },
    ),
    "dqn": Entry(
        "train DQN, with quantiles or as Rainbow",
        "tfa_ext.agents.dqn:DqnAgent",
        "tfa_ext.agents.off_policy:OffPolicy",
        "dqn",
        title=lambda settings: _with_bonus("DQN", "DqnAgent", settings),
        is_discrete_only=True,
        parts={
            "DqnAgent.bonus": (*_BONUS, "DqnAgent.bonus_refresh"),
            "DqnAgent.head": tuple(
                f"DqnAgent.{n}" for n in ("num_atoms", "value_range", "clip_returns", "huber")
            ),
            "DqnAgent.optimizer": ("Adam.",),
        },
    ),
    "efficientzero": Entry(
        "train EfficientZero, which searches a learnt model",
        "tfa_ext.agents.efficientzero:EfficientZeroAgent",
        "tfa_ext.agents.off_policy:OffPolicy",
        "efficientzero",
        title=lambda settings: _with_bonus("EfficientZero", "EfficientZeroAgent", settings),
        is_discrete_only=True,
        parts={
            "EfficientZeroAgent.bonus": (*_BONUS, "EfficientZeroAgent.bonus_refresh"),
            "EfficientZeroAgent.optimizer": ("Adam.",),
            "EfficientZeroAgent.search": ("EfficientZeroAgent.num_considered",),
            "WorldModel.residual_channels": ("WorldModel.conv_layers", "WorldModel.latent_size"),
        },
    ),
}

ALIASES = {
    f"train_eval.{name}": flag.stands_for
    for entry in reversed(TABLE.values())
    for name, flag in entry.flags.items()
    if flag.stands_for
}
"""What each other name stands for until the algorithm is known: the first entry's setting."""

KEPT_WITH_WEIGHTS = {
    "ActorCriticNetwork": (
        *("hidden_sizes", "activation", "shared", "conv_layers", "residual_heads", "layer_norm"),
        "balance_fields",
    ),
    "Preprocessing": ("grayscale", "size", "frame_stack", "grid_categories", "read_as"),
    "load_environment": ("action_repeat",),
    "AtariProtocol": ("full_action_space",),
    "StandardizedPixels": ("pool", "frames", "floor", "scenes"),
    "Agent": ("pixels", "normalize_observations", "use_rnns"),
}
"""Settings that decide what weights mean, and so come with those of `init_from`."""
