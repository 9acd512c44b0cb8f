"""The losses and targets of DQN and EfficientZero against plain loops."""

import gin
import numpy as np
import pytest
import tensorflow as tf
from rollouts import IMAGE, LAST, make_agent, random_rollout
from tf_agents.specs import BoundedArraySpec, tensor_spec

import tfa_ext
from tfa_ext.compute.augmentation import augment
from tfa_ext.learning import q_heads
from tfa_ext.learning.replay_steps import Batches, Turn
from tfa_ext.networks import support

RNG = np.random.default_rng(0)
OUTPUTS, FOLLOWING = RNG.normal(0, 2, (2, 6, 5)).astype("f4")
REWARD, WEIGHT = RNG.normal(0, 2, (6, 1)).astype("f4"), np.float32([[0.9, 0, 0.5, 1, 0.7, 0.2]]).T


def huber(x):
    return 0.5 * x * x if abs(x) < 1 else abs(x) - 0.5


def shake(*networks):
    for network in networks:
        for weight in network.weights:
            weight.assign_add(RNG.normal(0, 0.2, weight.shape))


def test_the_quantile_loss_and_its_gradient():
    outputs, targets = tf.constant(OUTPUTS), REWARD + WEIGHT * FOLLOWING
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        loss = q_heads.Quantiles(5).loss(outputs, REWARD, WEIGHT, FOLLOWING)[0]
    terms, slopes = np.zeros(6), np.zeros((6, 5))
    for n, i, j in np.ndindex(6, 5, 5):
        error = targets[n, j] - OUTPUTS[n, i]
        share = abs((i + 0.5) / 5 - (error < 0)) / 5
        terms[n] += share * huber(error)
        slopes[n, i] -= share * np.clip(error, -1, 1)
    np.testing.assert_allclose(loss, terms, rtol=1e-5)
    np.testing.assert_allclose(tape.gradient(loss, outputs), slopes, atol=1e-6)


@pytest.mark.parametrize(("is_huber", "learnt"), [(False, 4.0), (True, 1 / 24)])
def test_the_scalar_head_learns_the_mean_of_a_skewed_return(is_huber, learnt):
    """One return in 25 is 100, and the others are 0. The slope of the loss is zero at `learnt`."""
    reward, none = np.float32([100] + [0] * 24)[:, None], np.zeros((25, 1), "f4")
    value = tf.Variable([learnt + 0.5])
    for _ in range(9):
        with tf.GradientTape() as tape:
            loss = q_heads.Scalar(is_huber).loss(value + none, reward, none, none)[0]
        value.assign_sub(tape.gradient(loss, value) / 25)
    assert float(value[0]) == pytest.approx(learnt, rel=1e-3)


@pytest.mark.parametrize(
    ("reward", "weight", "following", "is_beyond"),
    [
        (20, 0, 0, True),
        (-20, 0, 0, True),
        (0.2, 0.99, 10, True),  # on its way to 20
        (0.1, 0.99, 10, False),  # just 10
        (10, 0.99, 0.4, False),  # the value that follows may be noise
        (-3, 0.9, 10, False),
    ],
)
def test_which_targets_the_categorical_head_cannot_hold(reward, weight, following, is_beyond):
    logits = np.where(np.isclose(np.linspace(-10, 10, 51), following), 50, 0).astype("f4")[None]
    given = (np.float32([[reward]]), np.float32([[weight]]), logits)
    assert q_heads.Categorical(51, -10, 10).is_beyond_range(*given) == is_beyond


def test_the_categorical_loss():
    projected, chances = np.zeros((6, 5)), tf.nn.softmax(FOLLOWING).numpy()
    for n, j in np.ndindex(6, 5):
        place = (np.clip(REWARD[n, 0] + WEIGHT[n, 0] * (2 * j - 3), -3, 5) + 3) / 2
        below = min(int(place), 3)
        projected[n, below : below + 2] += chances[n, j] * np.array(
            [below + 1 - place, place - below]
        )
    loss = q_heads.Categorical(5, -3, 5).loss(OUTPUTS, REWARD, WEIGHT, FOLLOWING)[0]
    np.testing.assert_allclose(
        loss, -(projected * tf.nn.log_softmax(OUTPUTS)).numpy().sum(1), rtol=1e-5
    )


@pytest.mark.parametrize("double", [False, True])
def test_dqns_loss_on_windows_with_masks_ends_and_weights(double):
    seen = {
        "action_mask": BoundedArraySpec((3,), np.int32, 0, 1),
        "x": BoundedArraySpec((2,), np.float32, -1, 1),
    }
    options = {"head": "scalar", "gamma": 0.8, "reward_transform": "sign", "double": double}
    agent = make_agent(tfa_ext.DqnAgent, seen, BoundedArraySpec((), np.int64, 4, 6), **options)
    shake(agent.network, agent._target)
    steps, weights = random_rollout(agent, 40, 3), RNG.random(40)
    steps = tf.nest.map_structure(lambda x: x.numpy(), steps)
    mask, rows = (
        steps.observation["action_mask"],
        {k: x.reshape(160, -1) for k, x in steps.observation.items()},
    )
    assert np.take_along_axis(mask, steps.action[..., None] - 4, 2)[mask.any(2)].all()
    ours, theirs = (n(rows)[0].numpy().reshape(40, 4, 3) for n in (agent.network, agent._target))
    terms = []
    for n in np.flatnonzero(steps.step_type[:, 0] != LAST):
        total, weight, t = 0.0, 1.0, 0
        while t < 3 and steps.step_type[n, t] != LAST:
            total += weight * np.sign(steps.reward[n, t])
            weight, t = weight * 0.8 * steps.discount[n, t], t + 1
        best = np.where(mask[n, t], (ours if double else theirs)[n, t], -np.inf).argmax()
        error = total + weight * theirs[n, t, best] - ours[n, 0, steps.action[n, 0] - 4]
        terms.append(weights[n] * 0.5 * error**2)
    loss = agent.loss(tf.nest.map_structure(tf.constant, steps), tf.constant(weights)).loss
    assert float(loss) == pytest.approx(np.mean(terms), rel=1e-4)


def test_efficientzeros_targets_at_ends_and_with_age():
    options = {"unroll_steps": 2, "n_steps": 3, "gamma": 0.8, "correction_steps": 100}
    agent = make_agent(tfa_ext.EfficientZeroAgent, normalize_observations=False, **options)
    shake(agent._target)
    agent._collect_policy = agent.warm_up_policy  # which makes a rollout without searching
    steps, ages = random_rollout(agent, 60, 5), RNG.uniform(0, 400, 60).astype("f4")
    turn = Turn(steps, Batches(None, ages, None), tf.range(60), tf.constant([1, 2], tf.int64))
    targets = agent._targets(turn.rows, turn)
    latent = agent._target.represent(tf.reshape(steps.observation, [-1, 3]))
    values = support.decode(agent._target.predict(latent)[1]).numpy().reshape(60, 6)
    targets, steps = tf.nest.map_structure(np.asarray, (targets, steps))
    for n in np.flatnonzero(steps.step_type[:, 0] != LAST):
        end = next((t for t in range(6) if steps.step_type[n, t] == LAST), 5)
        terminates = steps.discount[n, end - 1] == 0
        for k in range(3):
            assert (targets.is_real[n, k], targets.is_decision[n, k]) == (k <= end, k < end)
            assert targets.is_known[n, k] == (k <= end or terminates)
            if not targets.is_known[n, k]:
                continue
            stop = min(k + max(3 - int(ages[n] // 100), 1), end)
            value = sum(0.8 ** (t - k) * steps.reward[n, t] for t in range(k, stop))
            value += 0 if terminates and stop == end else 0.8 ** (stop - k) * values[n, stop]
            assert targets.values[n, k] == pytest.approx(value, abs=1e-4)
            if k:
                assert targets.prefixes[n, k - 1] == pytest.approx(
                    steps.reward[n, : min(k, end)].sum()
                )

    # A search's rewards add up to the value prefix, which starts anew after two steps.
    model, latent, zeros = agent._target, latent[:4], tf.zeros(4)
    embedding = (latent, model.blank_memory(latent), zeros, zeros)
    for depth, action in enumerate(tf.constant(RNG.integers(3, size=(5, 4)), tf.int32)):
        if depth % 2 == 0:
            memory, total = model.blank_memory(latent), 0.0
        latent = model.advance(latent, action)
        logits, memory = model.prefix(latent, memory)
        embedding, _, _, reward = agent._planner.step(model, embedding, action)
        total += reward
        np.testing.assert_allclose(total, support.decode(logits), atol=1e-4)


def test_efficientzeros_loss_and_reanalysis_one_window_at_a_time():
    gin.parse_config([f"WorldModel.{x}_size = 6" for x in ("latent", "hidden", "projection")])
    options = {"unroll_steps": 2, "n_steps": 1, "num_simulations": 3, "reanalysis": 0.5}
    options |= {"value_coefficient": 0.3, "consistency_coefficient": 1.7, "chunk_size": 4}
    agent = make_agent(tfa_ext.EfficientZeroAgent, normalize_observations=False, **options)
    model, target = agent.network, agent._target
    shake(model, target)
    agent._collect_policy = agent.warm_up_policy
    steps, weights = random_rollout(agent, 9, 3, seed=1), RNG.uniform(0.5, 2, 9).astype("f4")
    stored = RNG.dirichlet(np.ones(3), (9, 4)).astype("f4")
    steps, seed = steps._replace(policy_info={"policy": stored}), agent._random.state.value()
    turn = Turn(steps, Batches(None, np.zeros(9, "f4"), None), tf.range(9), seed)
    targets = tf.nest.map_structure(np.asarray, agent._targets(turn.rows, turn))  # tested above
    plan = tf.function(lambda x, at: agent._planner.plan(target, x, None, (seed, at)).policy)

    def surprise(wanted, logits):
        return -np.sum(np.asarray(wanted) * tf.nn.log_softmax(logits).numpy())

    def unit(x):
        return np.ravel(x) / np.linalg.norm(x)

    rows = []
    for n in np.flatnonzero(steps.step_type[:, 0] != LAST):
        seen, terms = steps.observation[n, :, None], np.zeros(4)
        latent = model.represent(seen[0])
        memory = model.blank_memory(latent)
        for k in range(3):
            if k:
                latent = model.advance(latent, targets.actions[n, k - 1 : k])
                logits, memory = model.prefix(latent, memory)
                code = support.encode(targets.prefixes[n, k - 1], 30)
                terms[2] += targets.is_known[n, k] * surprise(code, logits)
                real = unit(model.project(model.represent(seen[k])))
                terms[3] += targets.is_real[n, k] * (1 - unit(model.guess(latent)) @ real)
            policy, value = model.predict(latent)
            searched = plan(target.represent(seen[k]), tf.constant([4 * n + k], tf.int32))
            wanted = searched if n < 5 else stored[n, k]
            terms[0] += targets.is_decision[n, k] * surprise(wanted, policy)
            code = support.encode(targets.values[n, k], 30)
            terms[1] += targets.is_known[n, k] * surprise(code, value)
        rows.append([*terms / 2, weights[n] * terms @ [1, 0.3, 1, 1.7] / 2])
    result = agent.loss(steps, tf.constant(weights)).extra
    names = ("policy_loss", "value_loss", "prefix_loss", "consistency_loss", "loss")
    np.testing.assert_allclose([result[name] for name in names], np.mean(rows, 0), rtol=2e-4)


def test_a_scalar_survives_its_code():
    x = np.float32([-900, -3.3, -1e-3, 0, 0.5, 1, 77.7, 5000])
    code = support.encode(x, 80).numpy()
    assert ((code > 0).sum(1) <= 2).all()
    np.testing.assert_allclose(support.decode(tf.math.log(code)), x, rtol=1e-4, atol=1e-5)


def test_standardised_images_are_shifted_after_pooling_so_a_still_background_stays_zero():
    pixels = tfa_ext.StandardizedPixels(pool=2)
    agent = make_agent(tfa_ext.DqnAgent, IMAGE, augment=True, pixels=pixels)
    experience = random_rollout(agent, 200, 3)
    background = RNG.integers(0, 150, IMAGE.shape, np.uint8)
    frames = np.broadcast_to(background, experience.observation.shape).copy()
    agent.normalizer.merge(agent.normalizer.sums(tf.constant(frames[:, 0]), tf.ones([200], bool)))
    frames[:, :, 16:18, 20:22] += 100
    seed, experience = tf.constant([3, 4], tf.int64), experience._replace(observation=frames)
    given = agent.model.training_inputs(experience, tf.range(200), [0], seed).numpy()
    sample, y, x = np.nonzero(abs(given).max(-1) > 1e-3)
    assert list(sample) == list(range(200))
    assert set(zip(y - 8, x - 10, strict=True)) == {(i - 2, j - 2) for i, j in np.ndindex(5, 5)}


def test_augmentation_is_a_shift_and_a_brightness_that_follow_from_the_position():
    images = RNG.integers(0, 220, (9, *IMAGE.shape), np.uint8)
    spec, seed = tensor_spec.from_spec(IMAGE), tf.constant([3, 4], tf.int64)
    changed = augment(images, spec, seed, tf.range(9)).numpy()
    np.testing.assert_array_equal(augment(images[5:], spec, seed, tf.range(5, 9)), changed[5:])
    found = set()
    for before, after in zip(
        np.pad(images, [(0, 0), (4, 4), (4, 4), (0, 0)], "edge"), changed, strict=True
    ):
        for y, x in np.ndindex(9, 9):
            crop = before[y : y + 36, x : x + 38]
            if abs(after - crop * (after.mean() / crop.mean())).max() < 1:
                found.add((y, x, round(after.mean() / crop.mean(), 3)))
    assert len(found) == 9 and all(0.89 < factor < 1.11 for *_, factor in found)
