"""Upgrades what earlier releases stored, as it is read. Nothing else knows of old formats.

A stored run keeps the behaviour that its weights were trained with. So a new default that changes
training needs an entry in `FORMER_BEHAVIOUR`, and a changed name in `state_variables()` a step in
`upgrade_state`. tests/training/test_stored_runs.py opens a stored run of each format.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfa_ext import console
from tfa_ext.errors import ConfigError

FORMAT_VERSION = 4
FORMAT_LINE = f"# Format: {FORMAT_VERSION}\n"
"""The first line of a saved configuration."""

# By the last format that lacks them: settings, with the value that does what that format did.
FORMER_BEHAVIOUR = {
    1: {
        "AcktrAgent.advantage_floor": "0.0",
        "ActorCriticNetwork.balance_fields": "False",
        "Preprocessing.call_action_masks": "False",
        "Preprocessing.one_hot_grids": "False",
        "RndPpoAgent.advantage_floor": "0.0",
    },
    2: {
        "AcktrAgent.critic_epochs": "0",
        "DqnAgent.clip_returns": "True",
        "DqnAgent.huber": "True",
        "EfficientZeroAgent.clip_returns": "True",
        "Preprocessing.stack_again": "True",
        "Preprocessing.strict": "False",
        "train_eval.eval_env_kwargs": "None",
        "train_eval.eval_env_name": "None",
    },
    3: {
        "Preprocessing.read_as": "{'VectorEnv': 'numbers'}",
        "train_eval.eval_env_reset_options": "None",
    },
}
FORMER_ATTRIBUTES = {
    "_annealing": None,
    "_as_trajectory": "_uncentred",  # it holds nothing, and marks a file that lacks the centre
    "_bonus_schedule": "_targets.schedule",
    "_kl_brake": None,
    "_make_targets": "_targets",
}
"""Keys of an agent in users' `Checkpointer` files, and where each is now, if anywhere."""
FORMER_BONUS_ATTRIBUTES = {"task_weight": None}
UNCENTRED = (1.0, 0.0, 0.0)
"""The state of a `RewardCentre` that leaves rewards as they were before format 4."""
_GONE_IN_4 = (
    *("RndBonus.optimizer", "AcktrAgent.fit_step", "AcktrAgent.target_kl", "Kfac.nesterov"),
    *("Kfac.patches_per_sample", "Kfac.wide_input", "Kfac.wide_output_rank"),
)
_RETIRED = ("collect_episodes_per_iteration", "replay_buffer_capacity", "norm_init_episodes")
FORMER_DIGEST = "~"
"""Follows a stored digest from when users' code counted by its bytecode."""
_OUR_FILES = (
    "acktr|actor_critic|buffer|dqn2?|efficientzero|factored_count|first_order|first_visits|"
    "imitation|loading|noveld|optimizer|pair|pixels|preprocessing|protocol|rnd|rnd_ppo|settings|"
    "sum|world_model"
)
_GIN_NAMES = {
    "Settings": "train_eval",
    "adam": "Adam",
    "rmsprop": "RMSprop",
    "momentum_sgd": "MomentumSgd",
}

_Arrays = dict[str, Any]  # each has a `shape` and a `dtype`, and `np.asarray` reads it


def config_format(text: str) -> int:
    """The format of a saved configuration, which its comments tell."""
    stated = re.search(r"^# Format:(.*)", text, re.M)
    if stated is None:
        return 2 if re.search(r"^# Presets:", text, re.M) else 1
    if not stated[1].strip().isdecimal():
        raise ConfigError(f"`{stated[0].strip()}` names no format. Restore that line as it was.")
    return _readable(int(stated[1]), "saved configuration")


def upgrade_settings(settings: Mapping[str, str], version: int) -> dict[str, str]:
    """Today's form of a run's settings, each of which is the text of a gin value."""
    settings = _with_gin_names(settings) if version < 3 else dict(settings)
    owners = {name.rpartition(".")[0] for name in settings}
    for lacking, former in FORMER_BEHAVIOUR.items():
        if version <= lacking:
            used = {name: x for name, x in former.items() if name.rpartition(".")[0] in owners}
            settings = used | settings
    if version < 3:
        settings = _settings_to_3(settings)
    if version < 4:
        settings = _settings_to_4(_with_one_setting_for_each_choice(settings))
        settings = _with_envpools_name(_with_readings(settings))
    return settings


def upgrade_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a checkpoint's header. Its `format_version` stays, for `upgrade_state`."""
    version = _readable(header["format_version"], "checkpoint")
    upgraded = dict(header, settings=upgrade_settings(header["settings"], version))
    if version < 3:
        budget = float(header["settings"]["train_eval.num_environment_steps"])
        progress = min(1.0, header["counters"]["env_steps"] / budget)
        upgraded["counters"] = header["counters"] | {
            "progress": progress,
            "annealing": 1 - progress,
            "has_seen_reward": True,  # it is not known, and so must raise no alarm
        }
        upgraded |= {"task": None, "changes": []}
    if version < 4:
        upgraded["settings"] = _with_former_digests(upgraded["settings"])
        upgraded["task"] = upgraded["task"] and _with_former_digests(upgraded["task"])
    if header["settings"].get("load_environment.backend") == "'envpool_unchecked'":
        upgraded["task"] = None  # it was described under another name
    return upgraded


def upgrade_state(
    version: int, stored: Mapping[str, Any], fresh: Mapping[str, Any], settings: Mapping[str, str]
) -> _Arrays:
    """Returns a checkpoint's arrays under this release's names.

    Args:
        version: The checkpoint's format.
        stored: Its arrays.
        fresh: The `state_variables()` of a new agent, for what the format did not store.
        settings: The text of each setting in its header.
    """
    arrays = dict(stored)
    if version < 2:
        arrays = _state_to_2(arrays, fresh)
    if version < 3:
        arrays = _state_to_3(arrays, fresh, settings)
    if version < 4:
        arrays = _without_block_diagonal_maps(_state_to_4(arrays, fresh), fresh)
    return arrays


def upgrade_arrays(stored: Mapping[str, Any], fresh: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arrays in a `Checkpointer` file. Before format 4 they had no names, and some followed."""
    if "arr_0" not in stored:
        return stored
    added = {k: 0 * x.numpy() for k, x in fresh.items() if k.endswith(("fence", "effort"))}
    return added | dict(zip([x for x in fresh if x not in added], stored.values(), strict=False))


def _with_gin_names(settings: Mapping[str, str]) -> dict[str, str]:
    """Under gin's dynamic registration, our settings were saved by the names of their files."""
    if "settings.Settings.algorithm" not in settings:
        return dict(settings)

    def renamed(text: str) -> str:
        pattern = rf"(^|[@/])(?:{_OUR_FILES})\.(\w+)"
        return re.sub(pattern, lambda found: found[1] + _GIN_NAMES.get(found[2], found[2]), text)

    return {renamed(name): renamed(x) if "@" in x else x for name, x in settings.items()}


def _settings_to_3(settings: dict[str, str]) -> dict[str, str]:
    settings = {
        _without_old_module(name): _without_old_module(text) if "@" in text else text
        for name, text in settings.items()
        if name.rpartition("train_eval.")[2] not in _RETIRED
    }
    if settings.get("RndPpoAgent.use_rnd") == "False":  # any bonus that was named was left out
        settings["RndPpoAgent.bonus"] = "None"
    if settings.get("load_environment.backend") == "'envpool'":  # then it took any id
        settings["load_environment.backend"] = "'envpool_unchecked'"
    return settings


def _settings_to_4(settings: dict[str, str]) -> dict[str, str]:
    return {name: x for name, x in settings.items() if not name.endswith(_GONE_IN_4)}


def _with_one_setting_for_each_choice(settings: dict[str, str]) -> dict[str, str]:
    def value(name: str) -> str:
        text = settings.get(f"AcktrAgent.{name}", "None")
        while text.startswith("%") and text[1:] in settings:
            text = settings[text[1:]]
        return text

    weights = {value("value_coefficient"), value("value_fisher_scale")} - {"None"}
    if weights and value("critic_epochs") == "None":  # either of them chose one step for both
        settings["AcktrAgent.critic_epochs"] = "0"
    if "Kfac.kl_clip" in settings and re.fullmatch(r"[\d.e+-]+", value("target_kl")):
        settings["Kfac.kl_clip"] = repr(2 * float(value("target_kl")))
    return settings


def _with_former_digests(texts: Mapping[str, str]) -> dict[str, str]:
    digest = r"(#|^[\w.<>]+ )[\da-f]{8}$"
    return {name: re.sub(digest, rf"\g<0>{FORMER_DIGEST}", text) for name, text in texts.items()}


def _without_block_diagonal_maps(arrays: _Arrays, fresh: Mapping[str, Any]) -> _Arrays:
    """Only a Kronecker product has a second matrix for its input."""
    lacking = [name for name in fresh.keys() - arrays.keys() if re.search(r"/input\d+_1$", name)]
    owners = tuple(re.sub(r"(replanned/|adam/)?block\d.*", "", name) for name in lacking)
    if not owners:
        return arrays
    console.warn(
        "Notice: this checkpoint has block-diagonal factors for a layer that now gets a Kronecker "
        "product, so K-FAC estimates its factors anew. The weights are as they were."
    )
    anew = {name: x.numpy() for name, x in fresh.items() if name.startswith(owners)}
    return arrays | {name: x for name, x in anew.items() if not name.endswith("/step")}


def _with_readings(settings: dict[str, str]) -> dict[str, str]:
    """Four switches of `Preprocessing` are now values of its other settings."""
    settings = dict(settings)
    for owner in {name.rpartition(".")[0] for name in settings if "Preprocessing." in name}:
        readings = {}
        if settings.pop(f"{owner}.strict", None) == "False":
            readings["*"] = "image"
        if settings.pop(f"{owner}.stack_again", None) == "True":
            readings["*"] = "frame"
        if settings.pop(f"{owner}.call_action_masks", None) == "False":
            readings["action_masks()"] = "nothing"
        if readings:
            readings["VectorEnv"] = "numbers"
            settings[f"{owner}.read_as"] = repr(dict(sorted(readings.items())))
        has_amounts = settings.pop(f"{owner}.one_hot_grids", None) == "False"
        if has_amounts and settings.get(f"{owner}.grid_categories", "None") == "None":
            settings[f"{owner}.grid_categories"] = "()"
    return settings


def _with_envpools_name(settings: dict[str, str]) -> dict[str, str]:
    """EnvPool's own version of a task was a backend, and is now an id."""
    if settings.get("load_environment.backend") != "'envpool_unchecked'":
        return settings
    names = settings.keys() & {"train_eval.env_name", "train_eval.eval_env_name"}
    renamed = {name: re.sub("^'", "'EnvPool/", settings[name]) for name in names}
    return settings | renamed | {"load_environment.backend": "'gymnasium'"}


def _without_old_module(text: str) -> str:
    return re.sub(r"(tfa_ext\.)?(agents\.)?rnd_bonus\.RndBonus", "RndBonus", text)


def _state_to_2(arrays: _Arrays, fresh: Mapping[str, Any]) -> _Arrays:
    """Format 1 did not store what a user's subclass adds."""
    added = [name for name in fresh if "own" in name.split("/")]
    return {name: fresh[name].numpy() for name in added} | arrays


def _state_to_3(arrays: _Arrays, fresh: Mapping[str, Any], settings: Mapping[str, str]) -> _Arrays:
    arrays = {name: x for name, x in arrays.items() if name != "kl_brake"}
    for name in fresh.keys() - arrays.keys():
        if name == "temperature":  # it was found through the policy, as that one's last variable
            found = [each for each in arrays if each.startswith("own/_collect_policy/")]
            arrays[name] = arrays.pop(found[-1])
        elif name == "epsilon":  # it followed from the updates alone
            updates = float(np.asarray(arrays["train_step"]))
            steps = updates / float(settings["DqnAgent.updates_per_step"])
            decay = float(settings["DqnAgent.epsilon_decay_steps"])
            arrays[name] = np.array([1 - steps / decay if decay else 0, updates])
        elif name == "bonus_sweep" or re.fullmatch(r"bonus/(part_\d+/)*(numbers|rarity/.*)", name):
            arrays[name] = fresh[name].numpy()
    return _with_kronecker_factors(_with_count_scenes(arrays), fresh)


def _state_to_4(arrays: _Arrays, fresh: Mapping[str, Any]) -> _Arrays:
    """A predictor that had K-FAC goes on with Adam."""
    bonus = r"bonus/(part_\d+/)*"
    gone = bonus + r"(search/|rarity/parts/coordinates/|optimizer/)"
    arrays = {name: x for name, x in arrays.items() if name in fresh or not re.match(gone, name)}
    for name in fresh.keys() - arrays.keys():
        if re.match(bonus + r"(rarity/(fence|effort)|own/fence|optimizer/)", name):
            arrays[name] = fresh[name].numpy()
    if "centre" in fresh:
        arrays["centre"] = np.array(UNCENTRED, np.float32)
    for name in [x for x in arrays if re.search(r"normalizer/\d+/variance$", x)]:
        # Standardising added 1e-8, but took a policy's input for a constant below its rounding.
        variance, mean = (np.asarray(arrays[x]) for x in (name, name.replace("variance", "mean")))
        is_constant = variance < np.square(2.0**-23 * np.maximum(np.abs(mean), 1))
        arrays[name] = np.where(is_constant & ("bonus" not in name), 0, variance + 1e-8)
    return arrays


def _with_count_scenes(arrays: _Arrays) -> _Arrays:
    """The count once kept the first frame of each scene in arrays of its own."""
    for name in [name for name in arrays if name.endswith("/own/scene_levels")]:
        owner, levels = name.removesuffix("scene_levels"), np.asarray(arrays.pop(name))
        is_seen = np.arange(len(levels)) < np.asarray(arrays.pop(f"{owner}scenes_seen"))
        arrays[f"{owner}_scenes/0"] = levels.astype(np.float32)
        arrays[f"{owner}_scenes/1"] = is_seen.astype(np.float64)
    return arrays


def _with_kronecker_factors(arrays: _Arrays, fresh: Mapping[str, Any]) -> _Arrays:
    """K-FAC once gave some layers diagonal factors, which are of no use to it now."""
    if not ("optimizer/factor_updates" in arrays and "optimizer/replanned/factor_updates" in fresh):
        return arrays
    console.warn(
        "Notice: this checkpoint has diagonal factors for layers that now get Kronecker factors, "
        "so K-FAC estimates its factors anew. The weights are as they were."
    )
    dropped = {name for name in arrays if name.startswith("optimizer/") and name not in fresh}
    anew = {name: x.numpy() for name, x in fresh.items() if name.startswith("optimizer/")}
    return anew | {name: x for name, x in arrays.items() if name not in dropped}


def _readable(version: int, what: str) -> int:
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"This {what} has format {version}, and this tfa_ext reads up to {FORMAT_VERSION}. "
            "Upgrade tfa_ext."
        )
    return version
