"""What a report says of several runs."""

import csv
import itertools
import json
import re

import numpy as np
import pytest
from commands import TESTS
from stand_in_run import write_run

from tfa_ext.cli import main
from tfa_ext.reporting import charts, comparison, stored_runs
from tfa_ext.reporting.scores import score_groups

CURVES = {  # by learning rate and environment, one for each seed
    ("0.01", "CartPole-v1"): [[20, 480, 500], [20, 100, 490], [20, 30, 260]],
    ("0.01", "Acrobot-v1"): [[-500, -90, -100], [-400, -300, -200], [-450, -400, -300]],
    ("0.002", "CartPole-v1"): [[20, 40, 140], [25, 30, 260], [30, 30, 20]],
    ("0.002", "Acrobot-v1"): [[-500, -500, -400], [-500, -450, -300], [-500, -500, -500]],
}


def write(root, environment, seed, scores, others=(), **options):
    settings = {"train_eval.env_name": repr(environment), "train_eval.random_seed": str(seed)}
    write_run(root, settings | dict(others), scores, **options)


def report(*arguments, status=0):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(["report", *map(str, arguments)])


def table(root, *flags):
    report(root, *flags, f"--output={root / 'table.csv'}")
    with open(root / "table.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def groups(*roots):
    return comparison.group_runs(stored_runs.read_runs(roots))


@pytest.fixture
def sweep(tmp_path):
    for (rate, environment), seeds in CURVES.items():
        for seed, scores in enumerate(seeds):
            others = {
                "Adam.learning_rate": rate,
                "RndPpoAgent.gamma": str(len(environment) / 20),  # as presets differ
                "train_eval.num_threads": str(seed + 1),
            }
            write(tmp_path / rate / environment / f"s{seed}", environment, seed, scores, others)
    return tmp_path


def test_the_table_has_scores_steps_and_aggregates(sweep):
    rows = {(row["environment"], row["group"].split(" = ")[1]): row for row in table(sweep)}
    assert {row["group"] for row in rows.values()} == {
        *("RND-PPO, learning_rate = 0.002", "RND-PPO, learning_rate = 0.01")
    }
    pole, arm = rows["CartPole-v1", "0.01"], rows["Acrobot-v1", "0.01"]
    assert float(pole["score"]) == pytest.approx(1250 / 3) and float(arm["score"]) == -200
    reached = ("threshold", "steps_to_threshold", "seeds_at_threshold")
    assert [pole[key] for key in reached] == ["475.0", "300", "2"]
    assert [arm[key] for key in reached] == ["-100.0", "", "1"]
    # Scaled from 20 to 500 and from -500 to -100, the six are 1, 47/48, 1/2 and 1, 3/4, 1/2.
    leader, other = rows["all", "0.01"], rows["all", "0.002"]
    assert float(leader["score"]) == pytest.approx((1 + 47 / 48 + 0.75 + 0.5) / 4)
    assert leader["score_low"] == pole["score_high"] == ""  # three seeds are too few
    assert float(other["leader_improves"]) == pytest.approx(8.5 / 9)
    assert float(other["leader_improves_low"]) < 0.5


def test_thresholds_and_scales_can_be_given(sweep):
    flags = ("--threshold=-350", "--threshold=CartPole-v1=90", "--scale=-500,500")
    *rows, leader, _ = table(sweep, *flags)
    assert [row["steps_to_threshold"] for row in rows] == ["", "200", "300", "200"]
    assert float(leader["score"]) == pytest.approx((0.3 + 0.4 + 0.76 + 0.99) / 4)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--output=table.xlsx", ".html, .csv or .pdf"),
        ("--threshold=Pong=3", "They are on: Acrobot-v1, CartPole-v1"),
        ("--threshold=nan", "CartPole-v1=475"),
        ("--scale=5,1", "the lower first"),
    ],
)
def test_a_bad_flag_is_refused(sweep, monkeypatch, capsys, flag, words):
    monkeypatch.chdir(sweep)
    report(sweep, flag, status=2)
    assert words in capsys.readouterr().err and not list(sweep.glob("*.[a-z]*"))


def test_an_unfinished_group_is_marked_and_not_ranked(sweep):
    others = {"Adam.learning_rate": "0.5"}
    for name in ("CartPole-v1", "Acrobot-v1"):
        write(sweep / "pruned" / name, name, 0, [9000], others, status="interrupted")
    rows = [row for row in table(sweep) if row["group"].endswith("0.5")]
    assert [(row["environment"], row["unfinished"]) for row in rows] == [
        *(("Acrobot-v1", "1"), ("CartPole-v1", "1"))
    ]


@pytest.mark.parametrize("kind", ["html", "pdf", "csv"])
def test_runs_that_have_only_just_begun_are_named(tmp_path, capsys, kind):
    for name in ("A-v0", "B-v0"):
        write(tmp_path / name, name, 0, [], status="running")
    report(tmp_path, f"--output={tmp_path / 'report'}.{kind}")
    assert capsys.readouterr().out.count("has no score") == 2


def test_training_returns_count_towards_a_threshold_only_from_100_episodes(tmp_path):
    write(tmp_path / "a", "CartPole-v1", 0, [500, 400, 480], key="episode_return")
    (row,) = table(tmp_path)
    assert (row["metric"], row["steps_to_threshold"]) == ("episode_return", "300")


def test_each_environment_has_axes_that_fit_its_seeds(sweep):
    for seed in range(5):
        others = {"Adam.learning_rate": "1"}
        write(sweep / f"many{seed}", "CartPole-v1", seed, [20, 500 if seed else 20, 500], others)
    with charts.style():
        arm, pole = charts.learning_curves(score_groups(groups(sweep), None, {}, {})).axes
    np.testing.assert_allclose([arm.get_ylim(), pole.get_ylim()], [(-520.5, -69.5), (-4, 524)])
    drawn = [list(line.get_ydata()) for line in pole.lines]
    assert all(seed in drawn for seed in CURVES["0.01", "CartPole-v1"]) and [20, 404, 500] in drawn
    assert (len(arm.collections), len(pole.collections)) == (0, 1)  # only five seeds get a band
    assert set(pole.collections[0].get_paths()[0].vertices[:, 1]) == {20, 500}  # their range


@pytest.mark.parametrize("gap", [0.01, 1, 5, 40, 300])
def test_close_standings_have_ticks_that_can_be_read(tmp_path, gap):
    for name, score in (("a rather long name for a setting", 500), ("another", 500 - gap)):
        for task in ("A-v0", "B-v0"):
            write(tmp_path / f"{name}{task}", task, 0, [0, score], {"Mine.value": repr(name)})
    with charts.style():
        figure = charts.standings(score_groups(groups(tmp_path), None, {}, {}))
        figure.draw_without_rendering()
        for axes in figure.axes:
            low, high = axes.get_xlim()
            shown = [x for x in axes.get_xticklabels() if low <= x.get_position()[0] <= high]
            assert len(shown) >= 2 and not axes.xaxis.get_offset_text().get_text()
            boxes = [label.get_window_extent() for label in shown]
            assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


def test_groups_are_named_by_what_differs(tmp_path):
    for index, others in enumerate(
        [
            {"RndPpoAgent.use_rnd": "False"},
            {"RndPpoAgent.bonus": "@tfa_ext.FirstVisitBonus()"},
            {"RndPpoAgent.gamma": "0.9", "RndBonus.gamma": "0.9"},
            {"RndPpoAgent.gamma": "0.8", "RndBonus.gamma": "0.7"},
            {"train_eval.algorithm": "'acktr'", "RMSprop.epsilon": "1"},
            {"train_eval.algorithm": "'acktr'", "Kfac.damping": "1"},
        ]
    ):
        write(tmp_path / str(index), "A-v0", 0, [1], others)
    assert [group.label for group in groups(tmp_path)] == [
        *("PPO", "PPO + FirstVisitBonus"),
        "RND-PPO, RndBonus.gamma = 0.7, RndPpoAgent.gamma = 0.8",
        "RND-PPO, RndBonus.gamma = 0.9, RndPpoAgent.gamma = 0.9",
        *("A2C", "ACKTR"),
    ]
    stored = groups(TESTS / "training/format_1/rnd", TESTS / "training/format_1/acktr")
    titles = [f"{each} (the paper's bonus)" for each in ("RND-PPO", "ACKTR + RndBonus")]
    assert [group.label for group in stored] == titles
    assert stored[0].runs[0].series("loss")[:, 0].tolist() == [128, 192]  # the warm-up counts


def test_every_group_has_a_look_of_its_own():
    assert len(set(map(charts.look, range(100)))) == 100


def test_users_text_stays_text_in_every_format(tmp_path):
    for name, environment, value in (("<b>one", "=1+1", repr("<b>$\\x{$")), ("two", "@A", "2")):
        write(tmp_path / name, environment, 0, [-1, -2], {"Mine.value": value})
        write(tmp_path / f"{name}-plain", environment, 0, [1, 2], {"Mine.value": "1"})
    rows = table(tmp_path)
    assert {row["environment"] for row in rows} == {"'=1+1", "'@A", "all"}
    assert "-2.0" in [row["score"] for row in rows]
    report(tmp_path, f"--output={tmp_path / 'page.html'}")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;one" in page and "<b>" not in page and "<script" not in page
    report(tmp_path, f"--output={tmp_path / 'paper.PDF'}")
    paper = (tmp_path / "paper.PDF").read_bytes()
    assert len(re.findall(rb"/Type /Page\b", paper)) == 4 and b"/Type3" not in paper


def test_default_runs_are_named_by_their_agent_alone_on_every_environment(tmp_path):
    """The two environments have other defaults, and each has one run that departs from them."""
    runs = {
        "a": ("CartPole-v1", "0.1", "0.99", ""),
        "b": ("Pendulum-v1", "None", "0.9", ""),
        "c": ("CartPole-v1", "0.1", "0.5", "RndPpoAgent.gamma"),
        "d": ("Pendulum-v1", "2.0", "0.9", "ActorCriticNetwork.value_gain"),
    }
    for name, (environment, gain, gamma, chosen) in runs.items():
        others = {"ActorCriticNetwork.value_gain": gain, "RndPpoAgent.gamma": gamma}
        write(tmp_path / name, environment, 1, [1, 2], others)
        config = tmp_path / name / "operative_config.gin"
        config.write_text(f"# Chosen: train_eval.env_name {chosen}\n{config.read_text()}")
    found = {group.label: [run.name for run in group.runs] for group in groups(tmp_path)}
    assert found == {
        "RND-PPO": ["a", "b"],
        "RND-PPO, gamma = 0.5": ["c"],
        "RND-PPO, value_gain = 2.0": ["d"],
    }

    labels = {row["group"] for row in table(tmp_path, f"--name=Short-sighted={tmp_path / 'c'}")}
    assert labels == {"RND-PPO", "Short-sighted", "RND-PPO, value_gain = 2.0"}
    report(tmp_path / "a", f"--name=Other={tmp_path / 'c'}", status=2)

    report(
        tmp_path / "c",
        tmp_path / "d",
        f"--name=One={tmp_path / 'c'}",
        f"--output={tmp_path / 'r.html'}",
    )
    page = (tmp_path / "r.html").read_text()
    assert "did not finish on every" in page and "Interquartile mean</th>" not in page


def amend(root, records, **summary):
    (root / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    stored = json.loads((root / "summary.json").read_text())
    (root / "summary.json").write_text(json.dumps(stored | summary))


def test_groups_are_ranked_by_a_number_from_info(tmp_path, capsys):
    """The run with the highest return reports no success in its last evaluation."""
    for rate, score, last in (("1", 490, {}), ("2", 20, {"eval_info/is_success": 0.75})):
        write(tmp_path / rate, "CartPole-v1", 0, [score], {"Adam.learning_rate": rate})
        first = {"env_steps": 100, "eval_return": score, "eval_info/is_success": 0.5}
        amend(tmp_path / rate, [first, {"env_steps": 200, "eval_return": score} | last])

    def ranking(metric):
        rows = table(tmp_path, f"--metric={metric}")
        return [(row["group"][-1], float(row["score"]), row["threshold"]) for row in rows]

    assert ranking("eval_info/is_success") == [("2", 0.75, ""), ("1", 0, "")]
    assert ranking("-eval_info/is_success") == [("1", 0, ""), ("2", -0.75, "")]
    report(tmp_path, "--metric=eval_info/success", status=2)
    assert "one of: eval_return, episode_return, eval_info/is_success" in capsys.readouterr().err


def test_curves_begin_with_the_initial_policy_and_actions_are_averaged_over_seeds(tmp_path):
    for seed, counts in enumerate([[1, 3], [20, 20]]):
        write(tmp_path / str(seed), "CartPole-v1", seed, [30])
        actions = {"<b>": {"low": -0.5, "high": 1.5, "counts": counts}}
        records = [{"env_steps": 100, "eval_return": 30 + seed}]
        amend(
            tmp_path / str(seed), records, initial_eval={"eval_return": 480}, eval_actions=actions
        )
    found = groups(tmp_path)
    mean = charts.curves(found, "CartPole-v1", "eval_return", False).axes[0].lines[-1]
    assert mean.get_xydata().tolist() == [[0, 480], [100, 30.5]]
    assert table(tmp_path)[0]["seeds_at_threshold"] == "0"
    bars = charts.action_shares(found, "CartPole-v1", "<b>").axes[0].patches
    shown = np.array([(bar.get_center()[0], bar.get_height()) for bar in bars])
    assert shown == pytest.approx(np.array([(0, 0.375), (1, 0.625)]))
    report(tmp_path, f"--output={tmp_path / 'page.html'}")
    assert "<figcaption>&lt;b&gt;</figcaption><svg" in (tmp_path / "page.html").read_text()
