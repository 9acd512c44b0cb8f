"""The algorithms that a run can use. Loads no TensorFlow, so the command line reads it at once."""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Flag(NamedTuple):
    """A flag of a training command. It sets the `train_eval` setting of its name."""

    kind: Literal["text", "count", "switch"]
    help: str
    stands_for: str | None = None  # the gin name that the setting is another name for


class Entry(NamedTuple):
    """One algorithm. Code is named as `module:name`, and imported when a run needs it."""

    help: str
    agent: str  # the agent's class, which takes (time_step_spec, action_spec)
    builder: str  # makes the `Algorithm` from the agent
    presets: str  # the folder with a default preset for each kind of environment
    flags: Mapping[str, Flag] = {}
    games: Mapping[str, str] = {}  # a preset of its own, for each id that holds the key


_RETIRED = Flag("count", "From the 2019 script. Accepted without effect.")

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
            "collect_episodes_per_iteration": _RETIRED,
            "replay_buffer_capacity": _RETIRED,
            "norm_init_episodes": _RETIRED,
        },
        {"MontezumaRevenge": "rnd/montezuma.gin"},
    ),
    "acktr": Entry(
        "train ACKTR, or A2C",
        "tfa_ext.agents.acktr:AcktrAgent",
        "tfa_ext.agents.on_policy:OnPolicy",
        "acktr",
    ),
}

ALIASES = {
    f"train_eval.{name}": flag.stands_for
    for entry in TABLE.values()
    for name, flag in entry.flags.items()
    if flag.stands_for
}
