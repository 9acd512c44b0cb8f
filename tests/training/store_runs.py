"""Stores a tiny run of each agent, for test_stored_runs.py. Run it with a release's code:

    PYTHONPATH=RELEASE:tests python tests/training/store_runs.py tests/training/format_N

Each run stops one rollout short of its budget. Beside it, `NAME.npz` has observations, the greedy
actions on them, and the state after that release resumed the run and made the last update.
`stock_checkpointer/NAME` has the stopped agent as TF-Agents' `Checkpointer` saves it.
From format 3 on the folder is kept as a zip file, since the count tables are megabytes of zeros.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import tfa_ext

STOPPED_AT, BUDGET = 96, 128
SHARED = f"""
import stored_envs
train_eval.num_environment_steps = {BUDGET}
train_eval.num_parallel_environments = 4
train_eval.rollout_length = 8
train_eval.log_interval_steps = 32
train_eval.eval_interval_steps = 64
train_eval.num_eval_episodes = 1
train_eval.keep_checkpoints = 2
"""
RUNS = {
    "ppo": """
        train_eval.env_name = 'stored_envs:Rooms-v0'
        Preprocessing.frame_stack = 2
        ActorCriticNetwork.conv_layers = ()
        ActorCriticNetwork.hidden_sizes = (5,)
        RndPpoAgent.num_epochs = 2
        RndPpoAgent.num_minibatches = 2
        RndPpoAgent.entropy_schedule = [(0, 1), (1, 0.1)]
        RndPpoAgent.pixels = @StandardizedPixels()
        StandardizedPixels.pool = 6
        StandardizedPixels.scenes = 3
        StandardizedPixels.warm_up_steps = 64
        RndPpoAgent.bonus = @FactoredCountBonus()
        FactoredCountBonus.block = (6, 9)
        FactoredCountBonus.levels = 4
        FactoredCountBonus.stages = 2
        FactoredCountBonus.scenes = 3
        RndPpoAgent.imitation = @SelfImitation()
        SelfImitation.clips = 3
        SelfImitation.clip_length = 4
        SelfImitation.batch_size = 8
        tfa_ext.Adam.learning_rate = 0.01
    """,
    "recurrent": """
        train_eval.env_name = 'stored_envs:Dial-v0'
        train_eval.use_rnns = True
        ActorCriticNetwork.hidden_sizes = (4,)
        RndPpoAgent.num_epochs = 2
        RndPpoAgent.num_minibatches = 2
        RndPpoAgent.bonus = @BonusSum()
        BonusSum.parts = [@NovelDBonus(), @FirstVisitBonus()]
        RndBonus.feature_size = 4
        RndBonus.warm_up_steps = 32
        FirstVisitBonus.capacity = 16
    """,
    "acktr": """
        import stored_bonus
        train_eval.algorithm = 'acktr'
        train_eval.env_name = 'stored_envs:Ring-v0'
        ActorCriticNetwork.hidden_sizes = (4,)
        AcktrAgent.bonus = @stored_bonus.TasteBonus()
    """,
    "dqn": """
        train_eval.algorithm = 'dqn'
        train_eval.env_name = 'stored_envs:Ring-v0'
        Preprocessing.frame_stack = 2
        ReplayBuffer.capacity = 120
        DqnNetwork.hidden_sizes = (5,)
        DqnNetwork.noisy = True
        DqnAgent.num_atoms = 4
        DqnAgent.batch_size = 8
        DqnAgent.updates_per_step = 0.1
        DqnAgent.target_period = 4
        DqnAgent.warm_up_steps = 32
        DqnAgent.epsilon_decay_steps = 200
        DqnAgent.bonus = @RndBonus()
        RndBonus.feature_size = 4
        RndBonus.warm_up_steps = 32
    """,
    "efficientzero": """
        train_eval.algorithm = 'efficientzero'
        train_eval.env_name = 'stored_envs:Ring-v0'
        ReplayBuffer.capacity = 120
        WorldModel.latent_size = 4
        WorldModel.hidden_size = 5
        WorldModel.lstm_size = 3
        WorldModel.projection_size = 4
        WorldModel.support = 3
        EfficientZeroAgent.num_simulations = 3
        EfficientZeroAgent.unroll_steps = 2
        EfficientZeroAgent.n_steps = 2
        EfficientZeroAgent.batch_size = 8
        EfficientZeroAgent.updates_per_step = 0.1
        EfficientZeroAgent.target_period = 4
        EfficientZeroAgent.warm_up_steps = 32
        tfa_ext.Adam.learning_rate = 0.03
    """,
}
SINCE_FORMAT_3 = {
    "default_image": """
        train_eval.env_name = 'stored_envs:Rooms-v0'
        StandardizedPixels.pool = 6
        StandardizedPixels.warm_up_steps = 32
        ActorCriticNetwork.hidden_sizes = (5, 4)
        RndPpoAgent.num_minibatches = 2
        RndBonus.pool = 12
        RndBonus.feature_size = 4
        RndBonus.warm_up_steps = 32
    """,
    "default_vector": """
        train_eval.env_name = 'stored_envs:Ring-v0'
        ActorCriticNetwork.hidden_sizes = (4,)
        RndPpoAgent.num_epochs = 2
        RndPpoAgent.num_minibatches = 2
        RndBonus.feature_size = 4
        RndBonus.warm_up_steps = 32
    """,
    "dict_actions": """
        train_eval.env_name = 'stored_envs:Levers-v0'
        ActorCriticNetwork.hidden_sizes = (4,)
        RndPpoAgent.use_rnd = False
        RndPpoAgent.num_epochs = 2
        RndPpoAgent.num_minibatches = 2
    """,
    "kfac_predictor": """
        train_eval.algorithm = 'acktr'
        train_eval.env_name = 'stored_envs:Dial-v0'
        ActorCriticNetwork.hidden_sizes = (4,)
        AcktrAgent.value_coefficient = 0.2
        AcktrAgent.fit_step = False
        AcktrAgent.bonus = @RndBonus()
        RndBonus.new_parts = False
        RndBonus.optimizer = 'kfac'
        RndBonus.feature_size = 4
        RndBonus.warm_up_steps = 32
    """,
}
KEPT = ("checkpoints", "replay", "metrics.jsonl", "operative_config.gin", "summary.json")


def greedy_actions(agent, observations):
    import tensorflow as tf
    from tf_agents.trajectories import time_step as ts

    size = len(observations)
    step = ts.restart(tf.constant(observations), size)
    action = agent.policy.action(step, agent.policy.get_initial_state(size)).action
    if not tf.nest.is_nested(action):
        return action.numpy()
    return np.column_stack(tf.nest.flatten(action))


def store(name, target):
    from tf_agents.utils import common

    lines = [line.strip() for line in (SHARED + (RUNS | SINCE_FORMAT_3)[name]).splitlines()]
    stop = [lambda record, _: record["env_steps"] == STOPPED_AT]
    agent = tfa_ext.train_eval(name, gin_param="\n".join(lines), callbacks=stop).agent
    shutil.copytree(name, target / name, ignore=lambda *listing: _not_kept(name, *listing))
    for older in sorted((target / name).glob("checkpoints/ckpt-*"))[:-1]:
        older.unlink()
    stock = target / "stock_checkpointer" / name
    common.Checkpointer(str(stock), agent=agent).save(1)
    _drop_folder_names(stock / "checkpoint", stock)

    spec, rng = agent.time_step_spec.observation, np.random.default_rng(0)
    if spec.shape.rank == 3:  # blocks, so that pooling leaves them varied
        seen = rng.integers(256, size=(24, 6, 6, spec.shape[2])).repeat(6, 1).repeat(6, 2)
    else:
        seen = rng.uniform(-2, 8, (48, *spec.shape))
    seen = seen.astype(spec.dtype.name)
    expected = {"observations": seen, "greedy": greedy_actions(agent, seen)}

    resumed = tfa_ext.train_eval(name, gin_file=f"{name}/operative_config.gin").agent
    expected |= {f"updated/{key}": x.numpy() for key, x in resumed.state_variables().items()}
    np.savez_compressed(target / f"{name}.npz", **expected)


def _not_kept(root, folder, names):
    return [name for name in names if name not in KEPT] if folder == root else []


def _drop_folder_names(path, folder):
    path.write_text(path.read_text().replace(f"{folder}{os.sep}", ""))


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that the runs record no path of this machine
        for each in sys.argv[2:] or RUNS | SINCE_FORMAT_3:
            store(each, destination)
