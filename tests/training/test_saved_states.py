"""The search over saved states, and runs that learn its route."""

import weakref

import gymnasium
import numpy as np
import pytest
import route_envs
from commands import TINY_NETWORK, Python

import tfa_ext
from tfa_ext.environments import copying, loading, rewinding, source
from tfa_ext.environments.simulator import Sampler, Simulators, step
from tfa_ext.reporting import charts, comparison, stored_runs
from tfa_ext.saved_states.archive import Archive
from tfa_ext.saved_states.judge import Judge
from tfa_ext.saved_states.route import Rewards
from tfa_ext.saved_states.starts import Curriculum, RouteStarts
from tfa_ext.saved_states.subgoals import PROGRESS, Subgoals
from tfa_ext.training import build, train_eval

pytestmark = pytest.mark.usefixtures("_without_exports")
LEDGE, STEPS = "route_envs:Ledge-v0", 56_000
SMALL = ["ActorCriticNetwork.shared = True", "train_eval.rollout_length = 32"]
BRIEF = {"use_rnd": False, "gin_param": TINY_NETWORK, "dry_run": True}


def played(root, env_name=LEDGE, **options):
    """The rewards of a folder's route in a plain environment, and whether it ends the episode."""
    route, env = np.load(root / "route.npz"), gymnasium.make(env_name, **options)
    env.reset(seed=int(route["seed"]))
    steps = [env.step(action) for action in route["actions"]]
    assert not any(each[2] for each in steps[:-1])
    assert route["rewards"].tolist() == [np.float32(each[1]) for each in steps]
    return route["rewards"], steps[-1][2]


def demonstration(path, seed=5, **options):
    env, actions, is_over = route_envs.Ledge(**options), [], False
    env.reset(seed=seed)
    while not is_over:
        actions.append(env.turns[env.place])
        is_over = env.step(actions[-1])[2]
    np.savez(path, seed=seed, actions=actions)
    return path


@pytest.mark.parametrize(
    ("env_name", "backend", "method"),
    [
        (LEDGE, "gymnasium", rewinding.COPY),
        ("CartPole-v1", "gymnasium", rewinding.COPY),
        ("route_envs:WithMethods-v0", "gymnasium", rewinding.OWN),
        ("route_envs:Locked-v0", "gymnasium", rewinding.REPLAY),
        ("ALE/Pong-v5", "ale", rewinding.COPY),
        ("ALE/Pong-v5", "gymnasium", "the console"),
    ],
)
def test_any_row_repeats_what_followed_a_saved_state(env_name, backend, method):
    simulators = Simulators(loading.inspect_environment(env_name, backend=backend))
    simulator = simulators.open([7, 8, 9])
    assert simulators.method == method
    sampler, steps = Sampler(simulator.layout, np.random.default_rng(3)), simulator.reset()
    safe = route_envs.Ledge().turns[0] + route_envs.WAIT if "route" in env_name else 1
    steps = step(simulator, np.full(3, safe % 4, np.int32))
    state, seen, is_atari = simulator.save(1), [], "ALE" in env_name
    actions = [np.repeat(sampler.draw(steps.frames)[:1], 3) for _ in range(1 + 20 * is_atari)]
    for seeds in ([], [4, 5, 6], [None] * 3):
        for row, seed in enumerate(seeds):
            simulator.load(row, state, seed)
        seen.append(np.stack([step(simulator, x).frames[0].copy() for x in actions], 1))
    simulator.close()
    assert (seen[2] == seen[0][1]).all()
    assert not is_atari or (seen[1] != seen[1][0]).any()  # with a seed, other actions stick


@pytest.mark.parametrize("name", ["Ledge", "WithMethods", "Locked"])
def test_a_state_repeats_after_a_restart_and_after_fresh_randomness(name):
    """Which steps slip shows the state of the environment's generator."""
    simulator = Simulators(loading.inspect_environment(f"route_envs:{name}-v0")).open([7])
    turns = route_envs.Ledge().turns.astype(np.int32)

    def walk(place, count):
        places = [place]
        for _ in range(count):
            places.append(step(simulator, turns[places[-1:]]).frames[0].argmax())
        return places

    simulator.reset()
    walk(0, 3)
    for seed in range(4):
        simulator.restart(0, seed)
        assert step(simulator, turns[:1]).step_type == source.FIRST
        place = walk(0, 3)[-1]
        simulator.load(0, simulator.save(0), seed + 10)
        place = walk(place, 3)[-1]
        state, places = simulator.save(0), walk(place, 20)
        simulator.load(0, state)
        assert walk(place, 20) == places
    simulator.close()


def test_a_restored_state_is_freed_by_the_next():
    env = gymnasium.make(LEDGE)
    env.reset(seed=0)
    copier = copying.Copier(env)
    state = copier.save()
    copier.load(state)
    restored = weakref.ref(env.unwrapped.turns)
    copier.load(state)
    assert restored() is None


def test_a_state_that_does_not_repeat_is_refused_with_what_to_implement(tmp_path):
    with pytest.raises(tfa_ext.ConfigError, match=r"(?s)differs from.*`get_state\(\)`"):
        tfa_ext.search(tmp_path / "run", env_name="route_envs:Unrepeatable-v0")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["Drawn", "Masked", "Locked"])
def test_the_route_earns_in_a_plain_environment_what_the_search_says(tmp_path, name):
    env_name, options = f"route_envs:{name}-v0", {"size": 12, "prize": 7.0}
    bound = [f"load_environment.env_kwargs = {options}"]
    found = tfa_ext.search(
        tmp_path, env_name=env_name, gin_param=bound, num_environment_steps=15000
    )
    rewards, has_ended = played(tmp_path, env_name, **options)
    assert found["best_return"] == rewards.sum() == 7 and has_ended
    assert found["route_length"] == len(rewards)
    assert (tmp_path / "route.mp4").exists() == (name == "Drawn")


def test_it_searches_nested_and_continuous_actions(tmp_path):
    options = {"env_name": "route_envs:Nested-v0", "num_environment_steps": 15_000}
    bound = ["load_environment.env_kwargs = {'size': 12}"]
    assert tfa_ext.search(tmp_path, gin_param=bound, **options)["best_return"] == 1


def test_under_costs_it_takes_the_way_that_ends_the_episode_soonest(tmp_path):
    found = tfa_ext.search(tmp_path, env_name="CliffWalking-v1", num_environment_steps=20_000)
    rewards, has_ended = played(tmp_path, "CliffWalking-v1")
    assert has_ended and -25 < rewards.sum() == found["best_return"]


def test_a_resumed_search_is_the_one_that_never_stopped(tmp_path):
    options = {"env_name": "route_envs:Stairs-v0", "random_seed": 3}
    for folder, steps in (("whole", 20_000), ("parts", 9_000), ("parts", 20_000)):
        tfa_ext.search(tmp_path / folder, num_environment_steps=steps, **options)
    whole, parts = (np.load(tmp_path / x / "search.npz") for x in ("whole", "parts"))
    assert len(whole["parents"]) > 100
    for name in set(whole) - {"records"}:
        np.testing.assert_array_equal(whole[name], parts[name], name)
    with pytest.raises(tfa_ext.ConfigError, match="another seed"):
        tfa_ext.search(tmp_path / "whole", **options | {"random_seed": 4})


def test_ctrl_c_saves_a_search_and_the_command_resumes_it(tmp_path):
    flags = ("-m", "tfa_ext", "search", f"--root_dir={tmp_path / 'run'}", f"--env_name={LEDGE}")
    first = Python(tmp_path, *flags, "--num_environment_steps=5000000")
    first.wait_for("best return")
    first.process.send_signal(2)
    assert "The same command resumes" in first.finish(130)
    assert "Resuming" in Python(tmp_path, *flags, "--num_environment_steps=9000").finish(0)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, _without_exports):
    """Chance crosses the ledge once in 10**24 episodes."""
    bound = [SMALL[0], "load_environment.env_kwargs = {'size': 50}"]
    options = {"env_name": LEDGE, "num_environment_steps": STEPS, "gin_param": bound}
    options["rollout_length"] = 8
    root = tmp_path_factory.mktemp("runs")
    alone = tfa_ext.train_eval(root / "alone", **options)
    return alone, tfa_ext.train_eval(root / "guided", search_steps=32_000, **options)


def test_it_learns_a_deadly_task_that_rnd_ppo_alone_does_not(learnt):
    alone, guided = (each.summary for each in learnt)
    assert guided["eval_return"] == 1 and alone["best_episode_return"] == 0
    assert guided["env_steps"] < STEPS + 512 and 32_000 <= guided["search_steps"] < 32_400
    assert "gamma = 0.997\n" in (learnt[1].root_dir / "operative_config.gin").read_text()
    assert "tfa-ext search" in alone["diagnoses"][0]["message"]


def test_a_route_from_images_has_defaults_of_its_own_which_a_user_overrides():
    options = {"env_name": "ALE/Pong-v5", "search_steps": 5000, "use_rnd": False}
    found = train_eval.rehearse(build.Sources([], ["RndPpoAgent.gae_lambda = 0.8"], options))
    assert [found.settings[f"RndPpoAgent.{x}"] for x in ("gamma", "gae_lambda")] == ["0.993", "0.8"]


def test_the_report_names_saved_states_and_draws_success_along_the_route(learnt):
    runs = stored_runs.read_runs([each.root_dir for each in learnt])
    groups = comparison.group_runs(runs)
    assert [group.label for group in groups] == ["RND-PPO", "RND-PPO with saved states"]
    (titled, _) = comparison.group_runs(runs[::-1], {runs[1].root: "Mine"})
    assert titled.label == "Mine with saved states"
    rates = charts.success_along_route(runs[1]).axes[0].collections[0].get_array()
    assert rates[0, 0] < 0.1 and rates[-1, -1] > 0.7


def test_scores_come_only_from_whole_episodes_and_a_demonstration_resumes(tmp_path, capsys):
    """Starts near the end are rewarded at once, but from the true start the ledge is too long."""
    route = demonstration(tmp_path / "mine.npz", size=200)
    bound = [*TINY_NETWORK, "load_environment.env_kwargs = {'size': 200}"]
    options = {"env_name": LEDGE, "route": route, "gin_param": bound, "use_rnd": False}
    first = tfa_ext.train_eval(tmp_path / "run", num_environment_steps=6000, **options)
    assert "Saved states are used" in capsys.readouterr().out
    assert first.metrics[-1]["route_success/19"] > 0 == first.summary["best_episode_return"]
    assert first.summary["search_steps"] == 0 and first.summary["eval_return"] == 0
    later = tfa_ext.train_eval(tmp_path / "run", num_environment_steps=7000, **options)
    assert later.metrics[-1]["route_success/19"] > 0.5 * first.metrics[-1]["route_success/19"]
    tfa_ext.evaluate(tmp_path / "run", num_eval_episodes=1)
    assert "trained with saved states" in capsys.readouterr().out


def test_the_search_goes_on_once_acktr_has_mastered_the_route(tmp_path):
    bound = [*SMALL, "load_environment.env_kwargs = {'size': 100}"]
    result = tfa_ext.train_eval(
        tmp_path,
        algorithm="acktr",
        env_name="route_envs:Stairs-v0",
        gin_param=bound,
        search_steps=12_000,
        num_environment_steps=200_000,
        num_eval_episodes=0,
        log_interval_steps=1,
        callbacks=[lambda record, _: record["search_steps"] > 20_000],
    )
    *_, before, last = result.metrics
    assert before["route_success"] > 0.8 and last["route_return"] > before["route_return"]
    assert last["env_steps"] >= before["env_steps"] + 11_000
    (mesh,) = charts.success_along_route(*stored_runs.read_runs([tmp_path])).axes[0].collections
    assert np.flatnonzero(mesh.get_array().mask[0]).tolist() == [mesh.get_array().shape[1] - 1]


def test_a_search_without_a_reward_stops_the_run_and_says_so(tmp_path):
    options = BRIEF | {"dry_run": False, "env_name": LEDGE, "num_eval_episodes": 0}
    with pytest.raises(tfa_ext.TrainingError, match="found no reward in 4,"):
        tfa_ext.train_eval(tmp_path, search_steps=100, **options)


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        ({"actions": [0, 1]}, "cannot be read as a route"),
        ({"seed": -1, "actions": [0]}, "The seed"),
        ({"seed": 0, "actions": [4]}, "do not fit"),
        ({"seed": 0, "actions": [0.5]}, "do not fit"),
        ({"seed": 0, "actions": [[0]]}, "do not fit"),
        ({"seed": 0, "actions": np.array([{}])}, "cannot be read as a route"),
        ({"seed": 0, "actions": [1] * 9}, "its episode ends after 1 of 9"),
        ({"seed": 0, "actions": [3], "rewards": [2.0]}, "earns 0, unlike"),
    ],
)
def test_a_route_that_does_not_fit_is_refused_before_training(tmp_path, arrays, problem):
    np.savez(tmp_path / "route.npz", **arrays)
    with pytest.raises(tfa_ext.ConfigError, match=problem):
        tfa_ext.train_eval(env_name=LEDGE, route=tmp_path / "route.npz", **BRIEF)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"use_rnns": True}, "not with a recurrent policy"),
        ({"algorithm": "dqn", "use_rnd": None, "gin_param": ()}, "Only PPO and ACKTR"),
        ({"num_environment_steps": 5000}, "leaves too few"),
        ({"eval_on_training_env": True}, "several instances"),
        ({"num_parallel_environments": 1}, "some play whole episodes"),
        ({"gin_param": "load_environment.num_workers = 2"}, "stay in the process"),
    ],
)
def test_what_cannot_learn_a_route_is_refused(options, problem):
    with pytest.raises(tfa_ext.ConfigError, match=problem):
        tfa_ext.train_eval(env_name=LEDGE, search_steps=5000, **BRIEF | options)


def in_one_room(earned, cost=0.0):
    rooms = np.zeros(len(earned) + 1, int)
    return Subgoals(np.array(earned), rooms, Rewards(-cost, 0.0), lambda frames: 0)


def episodes_on_stairs(effect, cost, success, risk=0.0, count=400):
    """The curriculum, and each of its episodes' first cell, last cell and last discount."""
    simulators = Simulators(loading.inspect_environment("route_envs:Stairs-v0"))
    simulator, turns = simulators.open(list(range(8))), route_envs.Ledge().turns.astype(np.int32)
    steps, saved, earned = simulator.reset(), [], []
    while steps.step_type[0] != source.LAST:
        saved.append((simulator.save(0), [steps.frames[0][0].copy()]))
        steps = step(simulator, turns[steps.frames[0].argmax(1)])
        earned.append(steps.reward[0])
    times = np.arange(len(saved))
    curriculum = Curriculum(times, saved, in_one_room(earned, cost), True)
    curriculum.success[:] = success
    starts, episodes = RouteStarts(simulator, 8, 1, 0), []
    starts.follow(curriculum)
    steps, first, rng = starts.reset(), np.zeros(8, int), np.random.default_rng(0)
    for _ in range(count):
        places = steps.frames[0].argmax(1)
        first = np.where(steps.step_type == source.FIRST, places, first)
        for row in 1 + np.flatnonzero(steps.step_type[1:] == source.LAST):
            episodes.append((first[row], places[row], steps.discount[row]))
        effects = np.where(rng.random(8) < risk, route_envs.FALL, effect)
        steps = step(starts, (turns[places] + effects).astype(np.int32) % 4)
    starts.close()
    return curriculum, *np.array(episodes).T


@pytest.mark.parametrize("cost", [0.0, 1.0])
def test_running_out_of_time_is_terminal_unless_that_would_spare_costs(cost):
    *_, discounts = episodes_on_stairs(route_envs.WAIT, cost, 0.0)
    assert len(discounts) > 20 and set(discounts) == {cost}


def test_only_episodes_from_a_reset_go_on_past_their_goal():
    _, first, last, _ = episodes_on_stairs(route_envs.ONWARD, 0.0, 1.0)
    assert np.mean(first == 0) > 0.3 and np.mean(last[first == 0] == 30) > 0.8
    assert 20 in last[(first > 0) & (first < 8)]


@pytest.mark.parametrize(("risk", "is_mastered"), [(0.0, True), (0.035, False)])
def test_a_route_is_mastered_only_by_episodes_that_cover_all_of_it(risk, is_mastered):
    curriculum, *_ = episodes_on_stairs(route_envs.ONWARD, 0.0, 1.0, risk, 2000)
    assert curriculum.success.mean() > 0.6 and curriculum.is_mastered == is_mastered
    assert curriculum.completion == pytest.approx((1 - risk) ** 30, abs=0.12)


def test_a_successful_episodes_state_joins_the_start_as_far_from_the_goal():
    earned = np.zeros(100)
    earned[[39, 99]] = 1
    times, rng = np.arange(0, 100, 4), np.random.default_rng(0)
    curriculum = Curriculum(times, list(times), in_one_room(earned), True)
    assert [times[curriculum.before_goal(20, x)] for x in (24, 500)] == [76, 32]
    curriculum.vary(24, ("another", 0), rng)
    assert {curriculum.state(24, rng)[0] for _ in range(50)} == {96, "another"}


def test_starts_gather_where_the_policy_fails_just_before_where_it_succeeds():
    earned = np.zeros(200)
    earned[-1] = 1
    times = np.arange(0, 200, 4)
    curriculum = Curriculum(times, list(times), in_one_room(earned), True)
    curriculum.success[30:] = 1
    curriculum.reweigh()
    rng = np.random.default_rng(0)
    counts = np.bincount([curriculum.draw(rng) for _ in range(4000)], minlength=50)
    assert counts[22:30].min() > 5 * np.delete(counts, range(22, 30)).max()
    assert curriculum.task(10)[0] == 1 and curriculum.task(10)[1] > 160


def test_a_start_drawn_on_a_longer_route_is_the_last_of_a_shorter_one():
    simulator = Simulators(loading.inspect_environment(LEDGE)).open(list(range(8)))
    turns, steps = route_envs.Ledge().turns.astype(np.int32), simulator.reset()
    saved = (simulator.save(0), [steps.frames[0][0].copy()])
    longer, shorter = (
        Curriculum(np.arange(n), [saved] * n, in_one_room(np.eye(n)[-1]), True) for n in (20, 1)
    )
    starts, deadly = RouteStarts(simulator, 8, 1, 0), np.full(8, (turns[0] + 2) % 4)
    starts.follow(longer)
    starts.reset()
    assert (step(starts, deadly).step_type == source.LAST).all()
    starts.follow(shorter)
    assert (step(starts, deadly).step_type == source.FIRST).all()
    starts.close()


def through_rooms():
    """Room 2 is a detour and room 9 a flash. The rewards come in rooms 3 and 0."""
    stays = [(0, 30), (1, 40), (2, 30), (1, 25), (9, 3), (3, 50), (1, 30), (0, 33)]
    rooms, earned = np.repeat(*np.transpose(stays)), np.zeros(240)
    earned[[159, 239]] = 100, 300
    return Subgoals(earned, rooms, Rewards(0.0, 0.0), None)


def test_a_routes_subgoals_are_its_rewards_and_its_rooms_without_loops():
    subgoals = through_rooms()
    assert (1 + np.flatnonzero(np.diff(subgoals.along["reached"]))).tolist() == [
        *(30, 128, 160),
        *(178, 208, 240),
    ]
    times = np.arange(0, 240, 4)
    curriculum = Curriculum(times, list(times), subgoals, True)
    assert [curriculum.task(x)[0] for x in (0, 5, 20, 59)] == [1, 2, 2, 6]
    assert [times[curriculum.first_at(x)] for x in (0, 1, 3)] == [0, 32, 160]


def test_no_walk_earns_more_shaped_reward_than_the_subgoals_that_it_stands_beyond():
    subgoals, rng = through_rooms(), np.random.default_rng(0)
    progress, shaped = np.zeros(50, PROGRESS), 0
    for rooms in rng.integers(4, size=(200, 50)):
        shaped += subgoals.advance(progress, np.zeros(50), rooms)
        assert (shaped == 200 * progress["reached"]).all()
    assert set(progress["reached"]) == {0, 1, 2}


def test_shaped_rewards_go_only_to_episodes_that_are_not_scored():
    simulator = Simulators(loading.inspect_environment(LEDGE)).open(list(range(8)))
    turns, steps = route_envs.Ledge().turns.astype(np.int32), simulator.reset()
    saved = [(simulator.save(0), [steps.frames[0][0].copy()])]
    earned, rooms = 7 * np.eye(60)[-1], np.repeat([0, 1], [3, 58])
    subgoals = Subgoals(earned, rooms, Rewards(0.0, 0.0), lambda x: 1 * (x[0].argmax(1) >= 3))
    starts, returns = RouteStarts(simulator, 8, 2, 0), 0
    starts.follow(Curriculum(np.arange(1), saved, subgoals, True))
    steps = starts.reset()
    for _ in range(12):
        steps = step(starts, turns[steps.frames[0].argmax(1)])
        returns += steps.reward
    starts.close()
    assert returns.tolist() == [0, 0, 7, 7, 7, 7, 7, 7]


def test_the_judge_sees_a_faint_sprite_and_prefers_the_room_with_fewer_visits():
    judge = Judge(loading.inspect_environment("ALE/Pong-v5").layout)

    def visit(grey, count, sprite=0):
        frames, entries = np.full((count, 84, 84, 1), grey, np.uint8), Archive.blank(count)
        frames[:, 40, 40] += sprite
        steps = source.Steps(np.ones(count, int), np.zeros(count), np.ones(count), [frames])
        return judge.count(steps, np.arange(count), entries), entries[:1]

    visit(0, 900), visit(128, 400)
    (is_new, worn), (_, fresh) = visit(0, 1, sprite=40), visit(128, 1, sprite=40)
    assert is_new
    assert 1.9 < judge.novelty(fresh, 0.5) / judge.novelty(worn, 0.5) < 2.1
