"""The ids that EnvPool may step: those that a test shows to equal their originals."""

import re

from tfa_ext import errors

BACKEND = "load_environment.backend"

FAMILIES = {
    "Acrobot": r"Acrobot-v1",
    "CartPole": r"CartPole-v[01]",
    "MountainCar": r"MountainCar-v0",
    "MountainCarContinuous": r"MountainCarContinuous-v0",
    "BlockedUnlockPickup": r"MiniGrid-BlockedUnlockPickup-v0",
    "DistShift": r"MiniGrid-DistShift[12]-v0",
    "DoorKey": r"MiniGrid-DoorKey-(5x5|6x6|8x8|16x16)-v0",
    "Empty": r"MiniGrid-Empty-(8x8|16x16|(Random-)?(5x5|6x6))-v0",
    "FourRooms": r"MiniGrid-FourRooms-v0",
    "KeyCorridor": r"MiniGrid-KeyCorridor(S3R[123]|S[456]R3)-v0",
    "LavaCrossing": r"MiniGrid-LavaCrossing(S9N[123]|S11N5)-v0",
    "LavaGap": r"MiniGrid-LavaGapS[567]-v0",
    "Memory": r"MiniGrid-MemoryS(7|9|11|13|13Random|17Random)-v0",
    "ObstructedMaze (not Full)": r"MiniGrid-ObstructedMaze-([12]Dl(hb?)?-v0|(2Dlhb|[12]Q)-v[01])",
    "RedBlueDoors": r"MiniGrid-RedBlueDoors-(6x6|8x8)-v0",
    "SimpleCrossing": r"MiniGrid-SimpleCrossing(S9N[123]|S11N5)-v0",
    "Unlock": r"MiniGrid-Unlock-v0",
    "UnlockPickup": r"MiniGrid-UnlockPickup-v0",
}


def is_offered(env_id: str) -> bool:
    return any(re.fullmatch(pattern, env_id) for pattern in FAMILIES.values())


def refusal(env_name: object) -> errors.ConfigError:
    """The error for a name that is not offered."""
    return errors.ConfigError(
        f"{env_name} is not offered on EnvPool, whose tasks are rewrites: under the same name, "
        "many have other rewards, observations or time limits, or mazes with no way to the goal. "
        f"Set {BACKEND} = 'gymnasium'. The families that equal their originals are "
        f"{', '.join(FAMILIES)}.",
        BACKEND,
        "train_eval.env_name",
    )
