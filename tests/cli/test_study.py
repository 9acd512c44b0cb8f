"""Sweeps that reach for one study at the same moment."""

import multiprocessing
import sys

import optuna
import pytest

from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.sweeps import space, storage
from tfa_ext.sweeps.plan import Plan
from tfa_ext.sweeps.study import Study

GRID, SEARCH = "Adam.learning_rate=[1, 2, 3, 4, 5]", "Adam.learning_rate=log(1e-9, 1)"


def machine(folder, name, vary, num_trials=None, seed=1):
    varied = space.parse([vary])
    plan = Plan({"rnd": list(varied)}, varied, ["A-v0"], [seed], [], [], {"rnd": {}})
    (folder / name).mkdir(exist_ok=True)
    return Study(plan, folder / name, f"sqlite:///{folder / 'shared.db'}", "sweep", num_trials)


def meanwhile(monkeypatch, owner, name, action, after):
    """Has `action` run just before, or just after, the next call of a method."""
    method = getattr(owner, name)

    def once(*args, **options):
        monkeypatch.setattr(owner, name, method)
        if not after:
            action()
        result = method(*args, **options)
        if after:
            action()
        return result

    monkeypatch.setattr(owner, name, once)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("vary", "num_trials"), [(GRID, None), (SEARCH, 2), (SEARCH, 1)])
def test_no_trial_goes_to_two_machines_and_none_is_lost(
    tmp_path, monkeypatch, vary, num_trials, after
):
    first, taken = machine(tmp_path, "a", vary, num_trials), []

    def another_starts():
        taken.append(machine(tmp_path, "b", vary, num_trials).next_trial())

    meanwhile(monkeypatch, optuna.storages.RDBStorage, "_create_new_trial", another_starts, after)
    taken.extend(iter(first.next_trial, None))
    rates = [values["Adam.learning_rate"] for _, values in filter(None, taken)]
    assert len(set(rates)) == len(rates) == len(first.outcomes()) == (num_trials or 5)


def join(folder, index, barrier, answers):
    barrier.wait()
    try:
        machine(folder, str(index), GRID, seed=index % 2)
        answers.put(f"joined with seed {index % 2}")
    except Exception as error:
        answers.put(str(error).partition(":")[0])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_sweeps_that_start_together_on_a_new_database_agree_on_one_plan(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier, answers = context.Barrier(4), context.SimpleQueue()
    all_four = [
        context.Process(target=join, args=(tmp_path, i, barrier, answers)) for i in range(4)
    ]
    for each in all_four:
        each.start()
    for each in all_four:
        each.join()
    refusal, same, joined, also = sorted(answers.get() for _ in all_four)
    assert refusal == same == "The study 'sweep' was begun with other settings"
    assert joined == also and joined.startswith("joined")


def test_a_copy_of_a_folder_that_ends_the_same_trial_is_named(tmp_path):
    one = machine(tmp_path, "a", GRID)
    trial, _ = one.next_trial()
    other = machine(tmp_path, "a", GRID)
    other.finish(other.next_trial()[0], {"A-v0": 1})
    with pytest.raises(TrainingError, match="a copy of the other"), storage.naming_failures():
        one.finish(trial, {"A-v0": 2})


@pytest.mark.parametrize("url", ["me:hush@host", "nosuch://me:hush@host/studies"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="Give a URL such as") as caught:
        storage.open_url(url)
    assert "hush" not in str(caught.value)
