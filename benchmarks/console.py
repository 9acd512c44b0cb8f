"""Holds the Atari console against ALE, and writes the tables of docs/console.md.

python benchmarks/console.py equality   random play, frame by frame (12 minutes)
python benchmarks/console.py routes     searched routes, replayed on ALE (4 minutes)
python benchmarks/console.py agent      a Pong agent's play, after training it (5 minutes)
python benchmarks/console.py speed      against ALE and EnvPool, on an idle machine (3 minutes)

The first two resume, so delete their results to run them again. `--games` names some to redo.
"""

import argparse
import dataclasses
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import console_search
import harness
import numpy as np
from ale_py import vector_env

import tfa_ext
from tfa_ext.environments.atari.console import games
from tfa_ext.environments.atari.console.vector_env import ConsoleVectorEnv

sys.path.append(str(harness.ROOT / "tests/console"))
import against_ale

PAGE = "console.md"
SEEDS, FRAMES = range(3), 20_000
EPISODE_CAP = 16_000  # frames, so that even the longest games start again
SEARCH_STEPS, AGENT_STEPS, AGENT_GAMES = 20_000, 800_000, 5
LONG_SEARCHES = {"montezuma_revenge": 600_000, "hero": 200_000, "qbert": 100_000, "pong": 200_000}
SPEED_ROWS, SPEED_ROUNDS, ROUND_STEPS = 8, 8, 25
STARTING = """
import time
start = time.perf_counter()
from tfa_ext.environments.atari.console.vector_env import ConsoleVectorEnv
ConsoleVectorEnv("montezuma_revenge", 32).reset(seed=0)
print(time.perf_counter() - start)
"""


def _due(results: harness.Results, chosen: Sequence[str] | None) -> Sequence[str]:
    return chosen or [game for game in games.TITLES if game not in results]


def equality(chosen: Sequence[str] | None) -> None:
    results = harness.Results("console_equality")
    for game in _due(results, chosen):
        outcomes = [
            against_ale.Duel(game, EPISODE_CAP).play(against_ale.random_actions(game, seed), FRAMES)
            for seed in SEEDS
        ]
        results[game] = [dataclasses.asdict(each) for each in outcomes]
        print(game, [each.difference or "equal" for each in outcomes], flush=True)
    runs = [run for each in results.values() for run in each]
    differences = {
        game: run["difference"]
        for game, each in results.items()
        for run in each
        if run["difference"]
    }
    totals = [
        f"{sum(run[key] for run in runs):,}"
        for key in ("frames", "rewards", "game_overs", "truncations")
    ]
    header = ["Games equal", "Frames", "Frames with a reward", "Games over", "Truncations"]
    text = harness.table(
        header, [[f"{len(results) - len(differences)} of {len(results)}", *totals]]
    )
    harness.publish(PAGE, "equality", text + _listing(differences))


def _listing(differences: dict[str, str]) -> str:
    return "".join(f"\n`{game}` differs in {what}.\n" for game, what in differences.items())


def routes(chosen: Sequence[str] | None) -> None:
    results = harness.Results("console_routes")
    for game in _due(results, chosen):
        num_steps = LONG_SEARCHES.get(game, SEARCH_STEPS)
        route, score = console_search.find_route(against_ale.exact(game), num_steps, seed=0)
        outcome = dataclasses.asdict(against_ale.Duel(game).play(route))
        if not outcome["difference"] and outcome["score"] != score:
            outcome["difference"] = f"its score, which was {score} in the search"
        results[game] = outcome | {"search_steps": num_steps}
        print(game, results[game], flush=True)

    def row(name: str, runs: Sequence[dict]) -> list[str]:
        steps, frames = (f"{sum(run[key] for run in runs):,}" for key in ("search_steps", "frames"))
        equal = f"{sum(not run['difference'] for run in runs)} of {len(runs)}"
        return [name, steps, frames, f"{runs[0]['score']:,}" if len(runs) == 1 else "", equal]

    rows = [row(f"`{game}`", [results[game]]) for game in LONG_SEARCHES if game in results]
    others = [run for game, run in results.items() if game not in LONG_SEARCHES]
    header = ["Game", "Steps of search", "Frames of the route", "Score on ALE", "Routes equal"]
    text = harness.table(header, [*rows, row("All the others", others)])
    differences = {game: run["difference"] for game, run in results.items() if run["difference"]}
    harness.publish(PAGE, "routes", text + _listing(differences))


def agent(_: Sequence[str] | None) -> None:
    """It learns on the console, and then sees ALE's frames."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"num_environment_steps": AGENT_STEPS, "num_eval_episodes": 0, "num_threads": 1}
        tfa_ext.train_eval(folder, algorithm="acktr", env_name="PongNoFrameskip-v4", **options)
        run = tfa_ext.load(folder, "latest")
    duel, actions = against_ale.Duel("pong"), against_ale.exact("pong").actions
    own = [actions.index(each) for each in games.TITLES["pong"].actions]
    run.reset(seed=0)
    outcome = duel.play([0])
    while outcome.game_overs < AGENT_GAMES and not outcome.difference:
        duel.play([own[run.act(duel.pooled, greedy=False)]])
    verdict = f"differs in {outcome.difference}" if outcome.difference else "is equal throughout"
    harness.publish(
        PAGE,
        "agent",
        f"After {run.env_steps:,} steps it averages {outcome.score / AGENT_GAMES:+.1f} over "
        f"{AGENT_GAMES} games, or {outcome.frames:,} frames, and the console {verdict}.\n",
    )


def _steps_per_cpu_sec(game: str) -> dict[str, int]:
    """The three take turns, so that a change in the machine's speed meets them all."""
    import envpool

    shared = {"num_envs": SPEED_ROWS, "num_threads": 1, "stack_num": 1}
    theirs = {"repeat_action_probability": 0.25, "use_fire_reset": False}
    envs = {
        "console": ConsoleVectorEnv(game, **shared),
        "ale": vector_env.AtariVectorEnv(game, **shared, **theirs),
        "envpool": envpool.make_gymnasium(
            f"{game.title().replace('_', '')}-v5", **shared, **theirs
        ),
    }
    for name, env in envs.items():
        env.reset(**{"seed": 0} if name == "console" else {})  # ALE would load its games again
    rng, secs = np.random.default_rng(0), dict.fromkeys(envs, 0.0)
    for _ in range(SPEED_ROUNDS):
        actions = rng.integers(
            envs["console"].single_action_space.n, size=(ROUND_STEPS, SPEED_ROWS)
        )
        for name, env in envs.items():
            start = time.process_time()
            for each in actions.astype(np.int32):
                env.step(each)
            secs[name] += time.process_time() - start
    for env in envs.values():
        env.close()
    return {name: round(SPEED_ROUNDS * ROUND_STEPS * SPEED_ROWS / secs[name]) for name in envs}


def _starting_secs() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "NUMBA_CACHE_DIR": folder, "PYTHONPATH": str(harness.ROOT)}
        command = [sys.executable, "-c", STARTING]
        first, *later = (float(subprocess.check_output(command, env=variables)) for _ in range(4))
    return {"first": round(first, 1), "later": round(statistics.median(later), 2)}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def speed(chosen: Sequence[str] | None) -> None:
    results = harness.Results("console_speed")
    load = os.getloadavg()[0]
    rates = results.get("games", {}) | {
        game: _steps_per_cpu_sec(game) for game in chosen or games.TITLES
    }
    results["games"] = rates
    results["machine"] = {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "load": round(load, 1),
    }
    results["starting_secs"] = starting = _starting_secs()

    def ratio(game: str, peer: str) -> float:
        return rates[game]["console"] / rates[game][peer]

    def row(name: str, among: Sequence[str]) -> list[str]:
        speeds = [
            statistics.median(rates[game][key] for game in among) for key in ("console", *peers)
        ]
        ratios = [statistics.median(ratio(game, peer) for game in among) for peer in peers]
        return [name, *(f"{each:,.0f}" for each in speeds), *(f"{each:.1f}" for each in ratios)]

    peers = ("ale", "envpool")
    ranked = sorted(rates, key=lambda game: min(ratio(game, peer) for peer in peers))
    rows = [row(f"The median of {len(rates)}", ranked)]
    rows += [row(f"The least gain: `{ranked[0]}`", ranked[:1])]
    rows += [row(f"The most: `{ranked[-1]}`", ranked[-1:])]
    rows += [row(f"`{game}`", [game]) for game in ("montezuma_revenge", "pong") if game in rates]
    text = harness.table(["Game", "Console", "ALE", "EnvPool", "Times ALE", "Times EnvPool"], rows)
    text += (
        f"\nThe processor was an {_processor()} with {os.cpu_count()} cores, at a load of "
        f"{load:.1f} before the run.\nImporting the console and starting 32 games took "
        f"{starting['first']} s the first time, and {starting['later']} s after that.\n"
    )
    harness.publish(PAGE, "speed", text)


if __name__ == "__main__":
    parts = {"equality": equality, "routes": routes, "agent": agent, "speed": speed}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--games", nargs="+", choices=games.TITLES, metavar="GAME")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.games)
