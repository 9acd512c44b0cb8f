"""Several policies on the same seeds, and the trace of their steps."""

import csv
import json
import shutil
import tracemalloc

import gymnasium
import numpy as np
import own_envs
import pytest
from test_history import _toy_algorithm, train  # noqa: F401
from test_scores import LEFT, RIGHT, learn_in_turn
from toy_algorithm import CellBonus, Corridor

import tfa_ext
from tfa_ext.acting.collector import Episode
from tfa_ext.cli import evaluate, main, process
from tfa_ext.environments import loading
from tfa_ext.environments.watched import Remembering
from tfa_ext.reporting.video import Video
from tfa_ext.training import baselines, evaluation, spectator
from tfa_ext.training.action_counts import ActionCounts
from tfa_ext.training.side_by_side import Comparison
from tfa_ext.training.trace import Trace

pytestmark = pytest.mark.usefixtures("_without_xla", "_without_exports")


class Windy(Corridor):
    """Each episode has its luck, from both generators. Every step draws from them too."""

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self._luck = float(self.np_random.integers(1000) + np.random.randint(1000))
        return super().reset()[0], {"hint": 1}

    def step(self, action):
        cell, reward, ends, _, _ = super().step(action)
        self.np_random.random(), np.random.random()
        luck, self._luck = self._luck, 0.0
        return cell, reward + luck, ends, False, {"hint": 1} | ({"is_success": 1} if ends else {})


gymnasium.register("Windy-v0", Windy, max_episode_steps=12)


def hinted(observation, info):
    return info["hint"]


class Hesitant:
    """Goes left once, and so arrives a step late."""

    has_begun = False

    def __call__(self, observation):
        action, self.has_begun = int(self.has_begun), True
        return action


@pytest.fixture(scope="module")
def runs(tmp_path_factory, _toy_algorithm, _without_exports):  # noqa: F811
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        learn_in_turn(patch, [RIGHT, LEFT])
        return [train(folder / x, 1, env_name="Windy-v0").root_dir for x in ("=good", "bad")]


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_policies_meet_the_same_luck_so_their_differences_are_exact(runs):
    good, bad = map(str, runs)
    before = np.random.get_state()[1].copy()
    found = tfa_ext.evaluate(*runs, baselines=[hinted, Hesitant, "random"])
    assert (np.random.get_state()[1] == before).all()
    assert len(set(found.episodes["return"][good])) > 25
    assert found.differences["return"][good, bad] == (7, 7, 7)
    assert found.differences["return"][bad, "hinted"] == (-7, -7, -7)
    assert found.differences["length"][good, "Hesitant"] == (-1, -1, -1)
    arrivals = found.episodes["info/is_success"]["random"]
    assert 0 < arrivals.sum() < 30
    assert found.differences["return"][bad, "random"].value == pytest.approx(-7 * arrivals.mean())
    never = found.means["info/is_success"][bad]
    assert never.value == never.low == 0 < never.high < 0.2
    assert len(found.differences["return"]) == 7
    stored = json.loads((runs[1] / "evaluation.json").read_text())
    assert stored["returns"] == found.episodes["return"][bad].tolist()
    assert stored["actions"]["action"]["counts"] == [30 * 12, 0]


def test_the_command_prints_the_table_and_writes_steps_that_replay(
    runs, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(process, "load_package", lambda: None)
    monkeypatch.setattr(evaluate, "run_supervised", lambda target, *args: target(*args))
    monkeypatch.chdir(runs[0].parent)
    flags = ["--baseline=random", f"--baseline={__name__}:hinted", f"--trace={tmp_path}/a.csv"]
    with pytest.raises(SystemExit, match="^0$"):
        main(["evaluate", "=good", *flags, "bad"])
    assert "=good - bad 7 [7, 7]" in " ".join(capsys.readouterr().out.split())
    rows, env = rows_of(tmp_path / "a.csv"), gymnasium.make("Windy-v0")
    assert len({(row["policy"], row["episode"]) for row in rows}) == 4 * 30
    assert rows[0]["policy"] == "'=good"
    for row in rows:
        if row["step"] == "1":
            np.random.seed(int(row["seed"]))
            seen, _ = env.reset(seed=int(row["seed"]))
        assert row["observation"] == str(seen)
        seen, *outcome, info = env.step(int(row["action"]))
        assert [row[key] for key in ("reward", "terminated", "truncated")] == [*map(str, outcome)]
        assert row["info/is_success"] == str(info.get("is_success", ""))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"baselines": ["greedy"]}, "random, or a function"),
        ({"baselines": "random"}, "a list"),
        ({"baselines": ["nowhere:rule"]}, "cannot be imported: No module named 'nowhere'"),
        ({"baselines": [lambda seen: 2]}, r"value 2 is no choice.*Discrete\(2\)"),
        ({"baselines": [lambda seen: 0.5]}, "value 0.5 is no choice"),
        ({"baselines": [lambda seen: None]}, "value is None"),
        ({"baselines": [lambda seen, more: 0]}, "(?s)called with the observation.*'more'"),
        ({"trace": "nowhere/steps.csv"}, "a .csv file in a folder"),
    ],
)
def test_bad_input_is_named(runs, given, message):
    with pytest.raises((tfa_ext.ConfigError, tfa_ext.TrainingError), match=message):
        tfa_ext.evaluate(runs[0], num_eval_episodes=1, **given)


def test_runs_on_other_tasks_are_compared_only_on_one(runs, tmp_path):
    other = shutil.copytree(runs[1], tmp_path / "other")
    with open(other / "operative_config.gin", "a") as file:
        file.write("load_environment.max_episode_steps = 3\n")
    with pytest.raises(tfa_ext.ConfigError, match="differ in max_episode_steps"):
        tfa_ext.evaluate(runs[0], other)
    found = tfa_ext.evaluate(runs[0], other, gin_param="load_environment.max_episode_steps = 4")
    assert "Mean length 4 in every episode" in str(found)


def test_a_number_that_some_episodes_lack_is_paired_where_both_have_it():
    ours = [Episode(0, 1, {"miss": 1.0, "cost": 3.0}), Episode(0, 1, {"miss": 5.0})]
    theirs = [Episode(0, 1, {"miss": 2.5}), Episode(0, 1, {"other": 9.0})]
    found = Comparison([0, 1], {"a": ours, "b": theirs}, [("a", "b")])
    assert found.differences["info/miss"]["a", "b"].value == -1.5
    assert found.means["info/miss"]["a"].value == 3
    assert (list(found.means["info/cost"]), found.differences["info/cost"]) == (["a"], {})
    assert "An interval needs 15" in str(found)


def play(env_name, baseline, count):
    with loading.load_viewer(env_name, 0) as viewer:
        counts, player = ActionCounts(viewer.action_spec()), baselines.find(baseline)[1]
        for seed in range(count):
            evaluation.play_round(viewer, 1, player(viewer, seed), 9, lambda *_: None, counts)
    return {name: each["counts"] for name, each in counts.histograms().items()}


def test_the_random_baseline_is_uniform_over_what_the_mask_allows():
    counts = play(own_envs.Aim, "random", 600)
    assert counts["action_tool"] == pytest.approx([300, 0, 300], rel=0.15)
    assert counts["action_also_0[0]"] == pytest.approx([300, 300], rel=0.15)
    assert counts["action_also_0[1]"] == [0, 600]
    assert counts["action_force[1]"] == pytest.approx([60] * 10, rel=0.4)


def test_a_rule_gives_nested_actions_as_the_environment_takes_them():
    action = {"tool": 7, "force": [-9.0, 0.1], "also": ([0, 1], 1.0)}
    counts = play(own_envs.Aim, lambda seen: action, 1)
    assert [each.index(1) for each in counts.values()] == [0, 1, 9, 0, 5, 2]
    with pytest.raises(tfa_ext.TrainingError, match=r"part \['also', 0\] is missing"):
        play(own_envs.Aim, lambda seen: {"tool": 7}, 1)


class Telling(gymnasium.Env):
    """Writes over its observation and its action."""

    def __init__(self, info):
        self._info, self._seen = info, {"at": np.float32([[0.1, 0]]), "screen": np.zeros((40, 40))}

    def reset(self, **_):
        return self._seen, {}

    def step(self, action):
        self._seen["at"] += 1
        action[0] = 9
        return self._seen, np.float32(-0.1), False, False, self._info()


def trace(path, info, steps):
    env = Remembering(Telling(info))
    with Trace(path) as tracing:
        env.reset()
        tracing.begin(env, "rule", 1, 0)
        for _ in range(steps):
            env.step([2])
            tracing.add()


def test_a_trace_holds_no_secret_and_no_formula(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TFA_EXT_SECRET_KEY", "hunter 2")
    monkeypatch.setenv("TFA_EXT_SECRET_PIN", "90417")
    info = {
        "hunter 2": 1,
        "log": ["at hunter%202", np.array(["hunter 2"])],
        "pin": np.int64(90417),
        "api_key": "unlisted",
        "url": "db://me:unlisted@host",
        "link": OSError("unlisted"),
        "note": '=HYPERLINK("x")\n,',
        "\ud800": -1,
        "raw": b"unlisted",
    }
    trace(tmp_path / "a.csv", lambda: info, 2)
    text = (tmp_path / "a.csv").read_text()
    assert [word for word in ("hunter", "90417", "unlisted") if word in text] == []
    row, _ = rows_of(tmp_path / "a.csv")
    assert row["info/note"] == "'" + info["note"] and row["info/\\ud800"] == "-1"
    assert row["info/log/0"] == "at {secret:KEY}" and row["info/link"] == "<OSError>"
    assert (row["observation/at/0/0"], row["action/0"], row["reward"]) == ("0.1", "2", "-0.1")
    assert "leaves out observation/screen" in capsys.readouterr().err


def test_a_trace_takes_no_memory_for_its_steps(tmp_path):
    tracemalloc.start()
    trace(tmp_path / "a.csv", lambda: {"note": "x" * 5000 + str(np.random.random())}, 2000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.csv").stat().st_size / 10


def test_a_trace_keeps_the_steps_before_an_error(tmp_path):
    infos = [{}, {}]
    with pytest.raises(IndexError):
        trace(tmp_path / "a.csv", infos.pop, 3)
    assert len(rows_of(tmp_path / "a.csv")) == 2


def test_each_frame_of_a_video_has_the_bonus_of_the_step_into_it(runs, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(spectator, "_MOST_FRAMES", 2)
    monkeypatch.setattr(Video, "add", lambda _, screen, bonus: shown.append((screen.max(), bonus)))
    monkeypatch.setattr(CellBonus, "visit", lambda _, cells, memory: cells / 8)
    tfa_ext.evaluate(runs[0], num_eval_episodes=2, video=tmp_path / "a.mp4")
    assert shown == [(40 * cell, cell / 8) for cell in range(6)]
