"""A report counts each run once, pools only seeds of one experiment, and shows only differences."""

import json
import pickle
import shutil

import pytest
from test_comparisons import groups, report, table, write

from tfa_ext.reporting import comparison

KWARGS = "load_environment.env_kwargs"


def amend(root, **more):
    path = root / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | more))


def members(*roots):
    return {group.label: [run.name for run in group.runs] for group in groups(*roots)}


def test_copies_links_and_nested_folders_count_once_each(tmp_path):
    runs, away = tmp_path / "runs", tmp_path / "away"
    write(runs / "a", "A-v0", 1, [0, 1])
    write(runs / "a" / "inside", "A-v0", 2, [0, 10])
    write(away / "linked", "A-v0", 3, [0, 100])
    write(runs / "same_seed_other_scores", "A-v0", 1, [0, 1000])
    write(runs / "0_backup_at_halfway", "A-v0", 3, [0], status="running")
    write(runs / "repeat", "A-v0", 2, [0, 10], {"train_eval.num_threads": "8"})
    shutil.copytree(runs / "a", runs / "copy")
    (runs / "link").symlink_to(away)
    (runs / "latest").symlink_to(runs / "a")
    (runs / "a" / "loop").symlink_to(runs)
    (row,) = table(runs, runs / "a", runs / "a/../latest", runs)
    assert (row["seeds"], row["unfinished"], float(row["score"])) == ("4", "0", 1111 / 4)


def test_a_copy_is_known_by_its_first_record_however_the_original_went_on(tmp_path):
    for name, budget, scores, secs in (
        ("backup", 200, [1, 2], 7.25),
        ("longer", 300, [1, 3, 4], 7.25),
        ("own_run", 100, [1], 6.5),
    ):
        write(tmp_path / name, "A-v0", 0, scores, {"train_eval.num_environment_steps": budget})
        path = tmp_path / name / "metrics.jsonl"
        path.write_text(path.read_text().replace("{", f'{{"wall_secs": {secs}, ', 1))
    assert list(members(tmp_path).values()) == [["own_run"], ["longer"]]


@pytest.mark.parametrize("harm", ["summary", "link", "no run"])
def test_a_run_that_cannot_be_read_is_refused_and_not_left_out(tmp_path, capsys, harm):
    for seed in (1, 2):
        write(tmp_path / "runs" / f"s{seed}", "A-v0", seed, [seed])
    if harm == "summary":
        (tmp_path / "runs/s2/summary.json").write_text("{")
    elif harm == "link":
        (tmp_path / "runs/s3").symlink_to(tmp_path / "unmounted")
    named = [tmp_path / "runs", *[tmp_path / "s4"] * (harm == "no run")]
    report(*named, f"--output={tmp_path / 'a.csv'}", status=2)
    assert {"summary": "s2", "link": "s3", "no run": "s4"}[harm] in capsys.readouterr().err


def test_python_objects_are_pooled_only_if_they_are_known_to_be_the_same(tmp_path):
    agent = {"train_eval.agent": "%PYTHON_OBJECT"}
    for seed, (name, environment) in enumerate(
        [("mine.Bold", "A-v0"), ("mine.Bold", "A-v0"), ("mine.Shy", "B-v0")]
    ):
        write(tmp_path / "new" / str(seed), environment, seed, [seed], agent)
        with open(tmp_path / "new" / str(seed) / "operative_config.gin", "a") as file:
            file.write(f"# Object: train_eval.agent is {name}\n")
        write(tmp_path / "old" / str(seed), "A-v0", seed, [seed], agent)
    assert members(tmp_path / "new") == {
        "RND-PPO, agent = mine.Bold": ["0", "1"],
        "RND-PPO, agent = mine.Shy": ["2"],
    }
    assert [row["seeds"] for row in table(tmp_path / "old")] == ["1", "1", "1"]
    assert [row["seeds"] for row in table(tmp_path / "old", "--pool_objects")] == ["3"]


def test_a_users_setting_counts_even_if_it_is_named_like_one_of_the_machine(tmp_path):
    for seed, workers in enumerate((2, 2, 5)):
        others = {"Factory.num_workers": workers, "train_eval.random_seed": "%seed", "seed": seed}
        write(tmp_path / str(seed), "A-v0", seed, [seed], others)
    assert list(members(tmp_path).values()) == [["0", "1"], ["2"]]


def test_a_run_that_changed_on_resuming_is_no_seed_of_one_that_did_not(tmp_path):
    for seed, (name, before) in enumerate(
        [
            ("train_eval.num_threads", "1"),
            ("train_eval.num_environment_steps", "200"),
            ("Adam.learning_rate", "0.5"),
        ]
    ):
        write(tmp_path / str(seed), "A-v0", seed, [seed], {"Adam.learning_rate": "0.1"})
        change = {"env_steps": 200, "before": {name: before}, "after": {name: "0.1"}}
        amend(tmp_path / str(seed), changes=[change])
    assert members(tmp_path) == {
        "RND-PPO, earlier settings = learning_rate 0.5 to step 200": ["2"],
        "RND-PPO, earlier settings = none": ["0", "1"],
    }


def test_tasks_are_told_apart_by_their_arguments_and_their_code(tmp_path):
    for seed, (size, code) in enumerate([(10, "#a"), (20, "#a"), (20, "#a"), (20, "#b")]):
        write(tmp_path / str(seed), "Sea", seed, [seed], {KWARGS: f"{{'n': {size}, 'm': 1}}"})
        amend(tmp_path / str(seed), task={"env_kwargs.n": str(size), "code": code})
    assert [(row["environment"], row["seeds"]) for row in table(tmp_path)[:3]] == [
        ("Sea {'n': 10, code: #a}", "1"),
        ("Sea {'n': 20, code: #a}", "2"),
        ("Sea {'n': 20, code: #b}", "1"),
    ]


@pytest.mark.parametrize(
    ("name", "plain", "other"),
    [
        ("load_environment.wrappers", "()", "[('mine.Clipped', {'most': 1})]"),
        ("load_environment.max_episode_steps", "None", "50"),
        ("train_eval.eval_env_name", "None", "'B-v0'"),
        ("train_eval.eval_env_kwargs", "None", "{'wind': 3}"),
    ],
)
def test_a_changed_task_is_another_environment(tmp_path, name, plain, other):
    for seed, others in enumerate([{}, {name: plain}, {name: other}]):
        write(tmp_path / str(seed), "CartPole-v1", seed, [seed], others)
    first, second = table(tmp_path)[:2]
    assert (first["environment"], first["seeds"], second["seeds"]) == ("CartPole-v1", "2", "1")
    assert second["threshold"] == "" and first["group"] == second["group"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'{"env_steps": 100', b'\0"env_steps": 100'),
        (b"444}", b"944}"),
        (b"444}\n", b"4"),
        (b'"episodes": 120', b'"episodes": 119'),
    ],
)
def test_a_damaged_log_is_not_scored(tmp_path, capsys, before, after):
    write(tmp_path, "A-v0", 0, [1, 444])
    amend(tmp_path, eval_return=444, eval_env_steps=200, episodes=120)
    assert table(tmp_path)[0]["score"] == "444.0"
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(before, after))
    report(tmp_path, f"--output={tmp_path / 'a.csv'}", status=2)
    assert "metrics.jsonl" in capsys.readouterr().err


def test_only_what_differs_is_shown_and_never_a_password(tmp_path, monkeypatch):
    def settings(level, depth, token):
        server = {"pin": "hush-1", "url": f"db://me:hush-2@host/{level}", "token": token}
        return {
            KWARGS: repr({"level": level, "phrase": "hush-3", "server": server}),
            "load_environment.wrappers": f"[(@Remote, {{'depth': {depth}, 'word': 'hush-4'}})]",
            "Login.word": "'hush-5'",
        }

    variants = [(1, 3, "hush-6"), (2, 3, "hush-6"), (2, 4, "hush-6"), (2, 4, "hush-7")]
    for seed, variant in enumerate(variants):
        write(tmp_path / str(seed), "A-v0", seed, [seed], settings(*variant))
    assert len(comparison.environments(groups(tmp_path))) == 4
    monkeypatch.setattr("tfa_ext.reporting.page._details", lambda *_: "")  # the slow charts
    for root, name in ((tmp_path, "all.csv"), (tmp_path, "all.html"), (tmp_path / "0", "one.html")):
        report(root, f"--output={tmp_path / name}")
        assert "hush" not in (tmp_path / name).read_text(encoding="utf-8")
    text = (tmp_path / "all.csv").read_text(encoding="utf-8")
    assert "'level': 2" in text and "['depth']: 4" in text


def test_a_report_keeps_only_an_outline_of_each_metric(tmp_path):
    write(tmp_path, "A-v0", 0, [])
    lines = (json.dumps({"env_steps": step, "loss": step / 7}) + "\n" for step in range(3000))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    (run,) = groups(tmp_path)[0].runs
    assert run.series("loss")[-1] == pytest.approx([2992, 2992 / 7])
    assert len(pickle.dumps(run)) < 10_000
