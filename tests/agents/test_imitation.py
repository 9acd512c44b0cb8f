"""Self-imitation: which steps are kept, and the step that is taken on them."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from rollouts import IMAGE, make_agent, random_outcomes, random_rollout, state_of

import tfa_ext
from tfa_ext.acting.frames import StackedFrames
from tfa_ext.normalization.pixels import enlarge, shrink
from tfa_ext.replay.clips import Clips, Outcomes

pytestmark = pytest.mark.usefixtures("_without_xla")
DENSE = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(8,), conv_layers=())


def slow_clips(outcomes, length, gamma):
    """Each clip as {(environment, time): (return, gap)}, by walking back from its reward."""
    is_cut = (outcomes.reward > 0) | outcomes.ends_return
    for end, env in np.argwhere(is_cut.T):
        clip, total = {}, min(outcomes.value_after[env, end], 0)
        for t in range(end, max(end - length, -1), -1):
            if t < end and (is_cut[env, t] or outcomes.is_first[env, t + 1]):
                break
            total = outcomes.reward[env, t] + gamma * total
            clip[env, t] = (total, max(total - outcomes.value[env, t], 0))
        if any(outcomes.reward[step] for step in clip):
            yield clip


@pytest.mark.parametrize("seed", range(5))
def test_the_clips_with_the_largest_gaps_are_kept_and_drawn_by_their_gaps(seed):
    rng = np.random.default_rng(seed)
    steps = random_outcomes(rng, 3, 40)
    reward = steps.reward.numpy() * (rng.random((3, 40)) < 0.4)
    real = ~steps.is_boundary().numpy()
    ends = steps.is_last().numpy() | (real & (rng.random((3, 40)) < 0.2))  # with lost lives
    outcomes = Outcomes(
        steps.is_first().numpy(), ends, real, reward, *rng.normal(size=(2, 3, 40)) - 0.5
    )
    clips = Clips(4, 3, 0.9, [np.zeros(2, np.int64)])
    for start, stop in ((0, 7), (7, 8), (8, 40)):  # a clip may span rollouts
        part = Outcomes(*(x[:, start:stop] for x in outcomes))
        clips.add(part, lambda t, start=start: [[(env, start + t) for env in range(3)]])

    ranked = sorted(slow_clips(outcomes, 3, 0.9), key=lambda c: sum(g for _, g in c.values()))
    assert len(ranked) > 4
    expected = np.array([(*step, *pair) for clip in ranked[-4:] for step, pair in clip.items()])
    batch = clips.sample(20_000, rng)
    drawn = np.column_stack([batch.fields[0], batch.returns])
    matches = np.isclose(drawn[:, None], expected[:, :3], atol=1e-5).all(2)
    assert (matches.sum(1) == 1).all()
    np.testing.assert_allclose(matches.mean(0), expected[:, 3] / expected[:, 3].sum(), atol=0.01)

    clips.revise(batch.places, np.where(batch.places == batch.places[0], 100.0, -1.0))
    assert np.mean(clips.sample(1000, rng).places == batch.places[0]) > 0.99


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_the_step_follows_the_gradient_of_the_imitation_loss(in_a_graph):
    agent = make_agent(
        tfa_ext.RndPpoAgent,
        IMAGE,
        use_rnd=False,
        network=DENSE,
        pixels=tfa_ext.StandardizedPixels(pool=2, frames=3),
        imitation=tfa_ext.SelfImitation(
            clips=2, clip_length=1, batch_size=5, value_coefficient=0.3
        ),
        optimizer=tf_keras.optimizers.SGD(0.01, momentum=0.5),
        reward_transform="sign",
        chunk_size=3,
    )

    def learn(rollout):
        return agent.imitator.learn(rollout, None, tf.sign(rollout.reward[:, :-1]))

    learn = tf.function(learn, autograph=False) if in_a_graph else learn
    rng, rollout = np.random.default_rng(0), random_rollout(agent, 2, 3)
    frames = rng.integers(256, size=(9, 18, 19, 1), dtype=np.uint8).repeat(2, 1).repeat(2, 2)
    index = rng.integers(9, size=(2, 4, 4), dtype=np.int32)
    stacks = np.moveaxis(frames[index][..., 0], 2, -1)
    rollout = rollout._replace(observation=stacks if in_a_graph else StackedFrames(frames, index))
    agent.model.observe(rollout)
    ones, rewards = tf.ones([2, 4], tf.int32), np.zeros((2, 4), np.float32)
    rollout = rollout._replace(step_type=ones, next_step_type=ones, discount=tf.zeros([2, 4]))
    before = state_of(agent)
    assert learn(rollout._replace(reward=tf.constant(rewards)))["imitation_gap"] == 0
    assert state_of(agent)["optimizer/slots/0"] == before["optimizer/slots/0"] == 0

    rewards[1, 2] = 7
    weights = agent.network.trainable_weights
    with tf.GradientTape() as tape:
        seen = stacks[1:, 2]
        logits, values, _ = agent.collect_policy.forward(seen, ones[1:, 2], ())
        gap = 1 - values[0, 0]
        loss = 0.3 * gap**2 - float(gap) * tf.nn.log_softmax(logits)[0, rollout.action[1, 2]]
    expected = [w - 0.01 * g for w, g in zip(weights, tape.gradient(loss, weights), strict=True)]
    metrics = learn(rollout._replace(reward=tf.constant(rewards)))
    assert float(metrics["imitation_gap"]) == pytest.approx(float(gap), rel=1e-5)
    for weight, wanted in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight, wanted, atol=1e-6)
    np.testing.assert_array_equal(state_of(agent)["clips/fields/0"][0], seen[:, ::2, ::2, 1:])


@pytest.mark.parametrize(
    ("rewards", "discounts", "returns"),
    [([0, 0, 0, 1], [1, 0, 1, 1], [0.5, 1]), ([-1, -1, -1, 0], [1, 1, 1, 0], [-1.75, -1.5, -1, 0])],
    ids=["a lost life cuts the way to a reward", "with costs, the end is the reward"],
)
def test_what_an_agent_keeps(rewards, discounts, returns):
    imitation = tfa_ext.SelfImitation(clips=1, batch_size=2)
    agent = make_agent(tfa_ext.RndPpoAgent, use_rnd=False, gamma=0.5, imitation=imitation)
    rollout, ones = random_rollout(agent, 1, 4), tf.ones([1, 5], tf.int32)
    info = rollout.policy_info | {"values": tf.fill([1, 5, 1], min(0.0, 5.0 * rewards[0]))}
    discount = tf.constant([[*discounts, 1.0]])
    rollout = rollout._replace(
        step_type=ones, next_step_type=ones, discount=discount, policy_info=info
    )
    agent.imitator.learn(rollout, None, tf.constant([rewards], tf.float32))
    state = state_of(agent)
    assert state["clips/returns"][state["clips/weights"] > 0].tolist() == returns


@pytest.mark.parametrize("pool", [1, 2, 3])
def test_stored_frames_are_within_half_a_grey_level_of_what_the_policy_reads(pool):
    frames = np.random.default_rng(pool).integers(256, size=(5, 6, 12, 2), dtype=np.uint8)
    pixels = tfa_ext.StandardizedPixels(pool)
    means = frames.reshape(5, 6 // pool, pool, 12 // pool, pool, 2).mean((2, 4))
    replayed = enlarge(shrink(frames, pool), pool)
    assert abs(pixels.reduce(replayed, tf.TensorSpec(means.shape[1:])) - means).numpy().max() <= 0.5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"imitation": True}, "@SelfImitation"),
        ({"imitation": tfa_ext.SelfImitation(), "use_rnns": True}, "recurrent"),
        ({"imitation": tfa_ext.SelfImitation(clips=10**10)}, "SelfImitation.clips"),
    ],
)
def test_imitation_that_cannot_work_is_refused(options, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        make_agent(tfa_ext.RndPpoAgent, use_rnd=False, **options)
