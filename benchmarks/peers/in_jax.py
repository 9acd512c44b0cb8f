"""SBX and rejax on the benchmark's CartPole workload. It runs in the peers' own environment."""

import argparse
from pathlib import Path

from update_log import log_update

NUM_ENVS, LENGTH, EPOCHS, MINIBATCHES = 8, 128, 4, 4
_UPDATES_IN_A_CALL = 10


def train_sbx(steps: int, root_dir: Path) -> None:
    from sbx import PPO
    from stable_baselines3.common.env_util import make_vec_env

    sizes = {"n_steps": LENGTH, "batch_size": NUM_ENVS * LENGTH // MINIBATCHES, "n_epochs": EPOCHS}
    envs = make_vec_env("CartPole-v1", NUM_ENVS)
    model = PPO("MlpPolicy", envs, **sizes, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    train = model.train

    def train_and_log() -> None:
        train()
        log_update(root_dir, model.num_timesteps)

    model.train = train_and_log
    model.learn(steps)


def train_rejax(steps: int, root_dir: Path) -> None:
    """Its CartPole is gymnax's, which is compiled together with the updates."""
    import jax
    from rejax import PPO

    sizes = {"num_envs": NUM_ENVS, "num_steps": LENGTH, "num_minibatches": MINIBATCHES}
    network = {"hidden_layer_sizes": (64, 64), "activation": "tanh"}
    ppo = PPO.create(env="CartPole-v1", num_epochs=EPOCHS, agent_kwargs=network, **sizes)

    @jax.jit
    def iterate(state):
        return jax.lax.fori_loop(0, _UPDATES_IN_A_CALL, lambda _, x: ppo.train_iteration(x), state)

    state, per_call = ppo.init_state(jax.random.PRNGKey(0)), _UPDATES_IN_A_CALL * NUM_ENVS * LENGTH
    state = iterate(state)  # its result has other types than a new state, so the next compiles too
    for done in range(2 * per_call, steps + 1, per_call):
        state = jax.block_until_ready(iterate(state))
        log_update(root_dir, done)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["sbx", "rejax"])
    parser.add_argument("steps", type=int)
    parser.add_argument("--root_dir", type=Path, required=True)
    options = parser.parse_args()
    {"sbx": train_sbx, "rejax": train_rejax}[options.library](options.steps, options.root_dir)


if __name__ == "__main__":
    main()
