"""Count-weighted RND: its weights, its coordinates, and how it is mixed with a task's reward."""

import collections
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from rollouts import FIRST, LAST, MID, make_agent, random_outcomes, random_rollout, state_of, update
from tf_agents.specs import BoundedArraySpec, tensor_spec

import tfa_ext
from tfa_ext.compute.replicas import Replicas
from tfa_ext.exploration.coordinates import Coordinates
from tfa_ext.networks.distributions import Categoricals, distribution_for
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.normalization.returns import ReturnScaler

pytestmark = pytest.mark.usefixtures("_without_xla")


def columns(trajectory, start, end):
    return tf.nest.map_structure(lambda x: x[:, start:end], trajectory)


def endless(reward, observation=()):
    """One episode in each row, which has begun in the first column."""
    step_type = np.full(np.shape(reward), MID, np.int32)
    following = tf.constant(step_type.copy())
    step_type[:, 0] = FIRST
    return random_outcomes(np.random.default_rng(0), *step_type.shape)._replace(
        step_type=tf.constant(step_type),
        next_step_type=following,
        observation=observation,
        reward=tf.constant(reward, tf.float32),
        discount=tf.ones(step_type.shape),
    )


def slow_weights(trajectory, cuts, parts_of, power):
    """The rule of docs/exploration.md, with sets. Each rollout is counted before it is weighed."""
    step_type, reward = trajectory.step_type.numpy(), trajectory.reward.numpy()
    frames = tf.nest.map_structure(np.asarray, trajectory.observation)
    counts, wholes = collections.Counter(), collections.Counter()
    seen, stages = [set() for _ in reward], [0] * len(reward)
    weights = np.zeros_like(reward[:, 1:])

    def look(b, t):
        frame = tf.nest.map_structure(lambda x: x[b, t], frames)
        parts = frozenset((stages[b], each) for each in parts_of(frame))
        new, is_new_whole = parts - seen[b], parts not in seen[b]
        seen[b] |= {*parts, parts}
        counts.update(new)
        wholes.update([parts] * is_new_whole)
        return parts, new, is_new_whole

    for start, end in cuts:
        looks = {}
        for b, t in np.ndindex(len(reward), end - start):
            t += start
            if step_type[b, t] == FIRST:
                seen[b], stages[b] = set(), 0
                look(b, t)
            if step_type[b, t] != LAST:
                if reward[b, t] > 0:
                    seen[b], stages[b] = set(), stages[b] + 1
                looks[b, t] = look(b, t + 1)
        for place, (parts, new, is_new_whole) in looks.items():
            options = [counts[each] ** -power for each in new]
            if is_new_whole:
                commonest = max(counts[each] for each in parts)
                whole = wholes[parts] * (1 + len(wholes) / 256)
                options.append(0.5 / min(commonest, whole) ** power)
            weights[place] = max(options, default=0)
    return weights


def count_alone(spec, **options):
    bonus = tfa_ext.RndBonus(new_parts=True, use_error=False, **options)
    bonus.build(spec)
    return bonus


@pytest.mark.parametrize(("seed", "power"), [(0, 0.5), (1, 1.0), (2, 0.7)])
def test_the_weights_of_a_nest_of_grids_and_categories_equal_those_from_sets(seed, power):
    rng = np.random.default_rng(seed)
    observation = {
        "grid": tf.constant(rng.random((3, 30, 2, 1, 4)) < 0.1, tf.uint8),
        "room": tf.constant(rng.integers(2, size=(3, 30, 3))),
    }
    leaves = [
        tf.TensorSpec([2, 1, 4], tf.uint8, "grid_stack2"),
        tensor_spec.BoundedTensorSpec([3], tf.int64, 0, 1),
    ]
    outcomes = random_outcomes(rng, 3, 30)
    trajectory = outcomes._replace(observation=observation, reward=tf.round(outcomes.reward / 3))

    def parts_of(frame):
        cells = [(row, tuple(cell[0, 2:])) for row, cell in enumerate(frame["grid"])]
        return cells + [(i, j, *frame["room"][[i, j]]) for i, j in ((0, 1), (1, 2), (0, 2))]

    bonus = count_alone(dict(zip(observation, leaves, strict=True)), power=power)
    cuts = ((0, 7), (7, 18), (18, 29))
    pieces = [bonus.score(columns(trajectory, a, b + 1)).raw for a, b in cuts]
    assert bonus._count.fence == 0
    expected = slow_weights(trajectory, cuts, parts_of, power)
    assert len(np.unique(expected)) > 8 and (expected == 0).any()
    np.testing.assert_allclose(np.hstack(pieces), expected, rtol=1e-5)


def weigh_frames(frames, spec):
    bonus = count_alone(spec)
    trajectory = endless(np.zeros([1, len(frames)]), tf.constant(np.array(frames)[None]))
    return bonus, bonus.score(trajectory).raw.numpy()[0]


def test_a_place_in_an_image_is_new_once_in_each_room():
    def frame(column, has_walls):
        image = np.zeros((44, 65, 1), np.uint8)
        image[20:] = 120 * has_walls
        image[2:4, 3 * column : 3 * column + 3] = 255
        return image

    route = [(0, 0), (1, 0), (0, 0), (1, 0), (0, 1), (1, 1), (0, 1), (1, 0), (2, 0)]
    spec = tf.TensorSpec([44, 65, 1], tf.uint8)
    weigher, weights = weigh_frames([frame(*each) for each in route], spec)
    assert weights.tolist() == [1, 0, 0, 1, 1, 0, 0, 1]
    assert weigher.metrics()["scenes_seen"] == 2


def test_an_episode_that_finds_nothing_new_begins_to_pay_again():
    frames = np.arange(600, dtype=np.uint8).reshape(-1, 1, 1) % 2
    _, weights = weigh_frames(frames, tf.TensorSpec([1, 1], tf.uint8))
    assert np.flatnonzero(weights).tolist() == [0, 258, 259, 517, 518]


def test_a_long_episode_never_takes_many_new_parts_for_old():
    frames = np.arange(400, dtype=np.int64)[:, None, None] + np.zeros((40, 40), np.int64)
    weigher, weights = weigh_frames(frames, tf.TensorSpec([40, 40], tf.int64))
    assert weights.min() == 1 and weigher._features.counts.sum() > 0.9 * frames.size


@pytest.mark.parametrize("side", [10, 200, 400])
def test_a_grid_that_never_changes_earns_nothing_however_large(side):
    frames = np.ones((9, side, side), np.int32)
    frames[6:, 3, 4] = 2
    _, weights = weigh_frames(frames, tf.TensorSpec([side, side], tf.int32))
    assert np.flatnonzero(weights).tolist() == [5]


@pytest.mark.parametrize("offset", [-1, 0, 10])
def test_only_an_unusually_high_reward_begins_a_stage(offset):
    reward = offset - np.random.default_rng(0).uniform(size=(1, 60))
    reward[0, 41] = offset + 5
    rollout = endless(reward, tf.zeros([1, 60, 1, 1], tf.uint8))
    raw = count_alone(tf.TensorSpec([1, 1], tf.uint8)).score(rollout).raw
    assert np.flatnonzero(raw).tolist() == [41]


def random_walk(rng, rows=16, length=256):
    """Columns: a place, a swing that keeps time with it, a flag, a setting, and three noises."""
    action = rng.integers(3, size=(rows, length))
    place = np.pad(np.cumsum(action - 1, 1), [(0, 0), (1, 0)]) * 0.01 + 500
    swing = np.pad(np.cumsum(rng.normal(size=action.shape) * (action != 1), 1), [(0, 0), (1, 0)])
    white = rng.normal(size=place.shape)
    others = (0, rng.normal(size=(rows, 1)), white, white.cumsum(1), np.arange(length + 1))
    return np.stack(np.broadcast_arrays(place, swing, *others), -1).astype(np.float32), action


def take_in(coordinates, values, action):
    by_time = action.reshape(*action.shape[:2], -1).swapaxes(0, 1)
    steps = (by_time, np.ones(by_time.shape[:2], bool), Replicas())
    coordinates.take_in(values.swapaxes(0, 1).__getitem__, *steps)


@pytest.mark.parametrize("seed", range(3))
def test_coordinates_that_no_action_moves_are_ignored_or_measured_from_the_start(seed):
    values, action = random_walk(np.random.default_rng(seed))
    coordinates = Coordinates(np.zeros(7, bool))
    for half in (slice(0, 5), slice(5, 16)):
        take_in(coordinates, values[half], action[half])
    assert (coordinates.gain == 0).tolist() == [False] * 4 + [True] * 3
    assert np.flatnonzero(coordinates.is_setting).tolist() == [3]
    flat = values[:, 1:].reshape(-1, 7).astype(np.float64)
    probe = flat[:1] + [3 * flat[:, 0].std(), 0, 1, 0, 9, 9, 9]
    deviations = (probe[0, :2] - flat[:, :2].mean(0)) / flat[:, :2].std(0)
    expected = 4 * np.arcsinh(np.array([*deviations, 1, 0, 0, 0, 0]) / 4)
    np.testing.assert_allclose(coordinates(probe, flat[:1])[0], expected, atol=1e-3)


def test_a_short_warm_up_ignores_no_coordinate():
    values, action = random_walk(np.random.default_rng(0), 4, 100)
    coordinates = Coordinates(np.zeros(7, bool))
    take_in(coordinates, values, action)
    assert coordinates.gain.all()


@pytest.mark.parametrize("joints", [9, 24, 150])
def test_no_joint_that_its_own_action_drives_is_ignored(joints):
    rng = np.random.default_rng(joints)
    action = rng.normal(size=(8, 256, joints))
    places = np.pad(action.cumsum(1), [(0, 0), (1, 0), (0, 0)]) * rng.lognormal(0, 9, joints)
    coordinates = Coordinates(np.zeros(joints + 1, bool))
    take_in(coordinates, np.dstack([places, rng.normal(size=(8, 257))]), action)
    assert np.flatnonzero(coordinates.gain == 0).tolist() == [joints]


def test_measuring_coordinates_takes_no_copy_of_a_long_rollout():
    values = np.random.default_rng(0).random((1, 2049, 8000), np.float32)
    tracemalloc.start()
    take_in(Coordinates(np.zeros(8000, bool)), values, np.arange(2048)[None] % 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.8 * values.nbytes


def test_the_bonus_gives_way_where_the_critic_expects_a_gain():
    options = {"yields_at": 0.4, "breadth": 0.07, "coefficient": 1.5, "extrinsic_coefficient": 3.0}
    given = {"normalize_advantages": False, "gae_lambda": 0.0, "gamma": 0.9}
    agent = make_agent(
        tfa_ext.RndPpoAgent, bonus=tfa_ext.RndBonus(episodic=True, **options), **given
    )
    rollout = random_rollout(agent, 3, 11)
    rollout = rollout._replace(reward=rollout.reward - 2)
    novelty, make_targets = agent.explorer.score(rollout), agent._targets
    values = rollout.policy_info["values"].numpy() - [1, 0]
    rollout.policy_info["values"] = tf.constant(values, tf.float32)
    is_real = ~rollout.is_boundary().numpy()[:, :-1]
    discount = rollout.discount.numpy()[:, :-1]
    task = rollout.reward[:, :-1] + 0.9 * discount * values[:, 1:, 0] - values[:, :-1, 0]
    own = novelty.scaled + 0.99 * discount * values[:, 1:, 1] - values[:, :-1, 1]
    for lowest in (0, values[:, :-1, 0][is_real].mean()):  # the first rollout shows the costs
        targets, metrics = make_targets(rollout, None, novelty)
        share = 1 / (1 + (np.maximum(values[:, :-1, 0] - lowest, 0) / 0.4) ** 2)
        expected = (3 * task + 1.5 * share * own).numpy()
        np.testing.assert_allclose(targets.advantages[:, :-1][is_real], expected[is_real], 1e-4)
        np.testing.assert_allclose(targets.breadth[:, :-1], 0.07 * 1.5 * share, 1e-4)
        assert float(metrics["bonus_weight"]) == pytest.approx(share[is_real].mean(), 1e-4)
    assert share.min() < 0.9


def test_narrowness_is_the_divergence_from_a_uniform_choice_among_the_allowed():
    actions = distribution_for(BoundedArraySpec((2,), np.int32, 0, [2, 1]))
    logits = np.array([[0.3, 9.0, -2.0, 1.0, -4.0]], np.float32)
    masked = Categoricals.forbid(tf.constant(logits), tf.constant([[1, 0, 1, 1, 1]]))
    expected = 0
    for allowed in ([0, 2], [3, 4]):
        chances = np.exp(logits[0, allowed]) / np.exp(logits[0, allowed]).sum()
        expected += np.mean(np.log(0.5 / chances))
    assert float(actions.narrowness(masked)[0]) == pytest.approx(expected, 1e-5)
    gaussian = distribution_for(BoundedArraySpec((2,), np.float32, -1, 3))
    parameters = tf.constant([[5, -5, np.log(0.5), np.log(7)]], tf.float32)
    assert float(gaussian.narrowness(parameters)[0]) == pytest.approx(np.log(4))


def test_a_scale_can_forget_and_can_be_bounded():
    rng = np.random.default_rng(0)
    loud, quiet, is_real = (
        rng.normal(0, 50, (3, 40)),
        rng.normal(size=(3, 40)),
        np.ones((3, 40), bool),
    )
    scalers = ReturnScaler(0.0), ReturnScaler(0.0, memory=100), ReturnScaler(0.0, is_bounded=True)
    for scaler in scalers:
        scaler.resize(3)
        for rewards in (loud, *[quiet] * 30):
            scaler.update(tf.constant(rewards, tf.float32), tf.constant(is_real), False)
    divisors = [1 / float(scaler.scale(tf.ones([]))) for scaler in scalers]
    expected = [np.hstack([loud, *[quiet] * 30]).std(), quiet.std(), np.abs(loud).max()]
    assert divisors == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("size", "pooled"), [((84, 84), (42, 42)), ((42, 54), (42, 54)), ((83, 84), (83, 84))]
)
def test_the_automatic_pool_fits_any_image_and_stack(size, pooled):
    spec = StandardizedPixels("auto", frames=2).reduced_spec(tf.TensorSpec([*size, 3], tf.uint8))
    assert spec.shape == [*pooled, 3]


def test_the_bonus_is_the_weight_times_the_root_of_the_error_and_learns_only_where_it_pays():
    spec = {
        "image": BoundedArraySpec((36, 38, 2), np.uint8, 0, 255, "image_stack2"),
        "place": BoundedArraySpec((3,), np.float32, -2, 5),
    }
    bonus = tfa_ext.RndBonus(new_parts=True, pool=2)
    agent = make_agent(tfa_ext.RndPpoAgent, spec, bonus=bonus, num_epochs=1, num_minibatches=1)
    rollout = random_rollout(agent, 2, 9)
    bonus.warm_up(rollout)
    before = state_of(agent)
    novelty = bonus.score(rollout, learn=False)
    assert all(np.array_equal(x, before[name]) for name, x in state_of(agent).items())
    arrivals = {k: tf.reshape(x[:, 1:], [18, *x.shape[2:]]) for k, x in rollout.observation.items()}
    errors = bonus.novelty_of(arrivals).numpy().reshape(2, 9)
    is_real = ~rollout.is_boundary().numpy()[:, :-1]
    np.testing.assert_allclose(novelty.raw, np.sqrt(errors) * is_real, 1e-4)  # all of it is new

    bonus.train(rollout, novelty._replace(raw=0 * novelty.raw))
    predictor = [name for name in before if name.startswith("bonus/predictor")]
    assert all(np.array_equal(state_of(agent)[name], before[name]) for name in predictor)
    assert update(agent, rollout)["coverage"] > 1000
    assert not np.array_equal(state_of(agent)[predictor[0]], before[predictor[0]])


@pytest.mark.parametrize(
    ("new_parts", "episodic", "ends"),
    [(False, None, False), (True, None, True), (True, False, False), (False, True, True)],
)
def test_the_return_ends_with_the_episode_on_new_parts_unless_it_is_told(new_parts, episodic, ends):
    assert tfa_ext.RndBonus(new_parts=new_parts, episodic=episodic).episodic is ends


@pytest.mark.parametrize("is_in_a_sum", [False, True])
def test_windows_of_episodes_are_refused_even_if_the_return_runs_through_their_ends(is_in_a_sum):
    bonus = tfa_ext.RndBonus(new_parts=True, episodic=False)
    agent = make_agent(tfa_ext.DqnAgent, bonus=tfa_ext.BonusSum([bonus]) if is_in_a_sum else bonus)
    with pytest.raises(tfa_ext.ConfigError, match="needs whole episodes"):
        agent.train(random_rollout(agent, 4, agent.train_sequence_length - 1))


def test_a_stock_checkpointer_keeps_what_the_bonus_has_counted_under_a_graph(tmp_path):
    def new_agent(seed):
        bonus = tfa_ext.RndBonus(new_parts=True, yields_at=0.25, breadth=0.03)
        options = {"bonus": bonus, "num_epochs": 1, "num_minibatches": 1}
        return make_agent(tfa_ext.RndPpoAgent, seed=seed, **options)

    agent, other = new_agent(0), new_agent(1)
    tf.function(agent.train)(random_rollout(agent, 3, 8))
    tf.train.Checkpoint(other).read(tf.train.Checkpoint(agent).write(str(tmp_path / "saved")))
    ours, theirs = state_of(agent), state_of(other)
    names = [name for name in ours if name.startswith(("bonus/rar", "bonus/waves"))]
    assert ours["bonus/rarity/counts"].any() and ours["bonus/waves"].all() and len(names) == 8
    assert [name for name in names if not np.array_equal(ours[name], theirs[name])] == []


def test_a_graph_waits_for_the_bins_of_its_own_rollout():
    def measured(wrap):
        options = {"bonus": tfa_ext.RndBonus(new_parts=True), "num_epochs": 1, "num_minibatches": 1}
        agent = make_agent(tfa_ext.RndPpoAgent, **options)
        metrics = wrap(agent.update)(random_rollout(agent, 3, 8))
        return [float(metrics[name]) for name in ("bonus_raw", "bonus_share")]

    eager = measured(lambda update: update)
    assert eager[1] < 0.9
    assert measured(lambda update: tf.function(update, autograph=False)) == pytest.approx(
        eager, 1e-4
    )
