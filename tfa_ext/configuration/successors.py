"""What replaces each setting of the 2019 RND script, of stock TF-Agents and of earlier releases."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterable, Iterator

from tfa_ext.errors import ConfigError

_CHECKPOINTS = "Set train_eval.checkpoint_interval_secs."
_LOGS = "Set train_eval.log_interval_steps."
_ROLLOUT = "Set train_eval.rollout_length, the steps of each environment between two updates."
_DIAGNOSTICS = "Diagnostics are always logged, and a callback can add more."
_NOT_NEEDED = "Remove it: the agent needs no such setting."
_PENALTY = "Give your own network's layers a kernel_regularizer, which joins the loss."
_ONLY_PPO = "Remove it: only PPO has such a setting."

# What differs between the agents, as PPO has it. The others' entries replace some of it.
_PPO = {
    "widths": "Set ActorCriticNetwork.hidden_sizes.",
    "networks": "Give both networks to a NetworkPair, as the agent's network.",
    "memory": "Set train_eval.use_rnns. The GRU takes the last of the hidden_sizes.",
    "rate": "Set Adam.learning_rate.",
    "norm": "Set Adam.max_gradient_norm.",
    "ratio": "Set RndPpoAgent.clip_ratio.",
    "value_clipping": "Set RndPpoAgent.value_clipping.",
    "kl": "There is no KL penalty. RndPpoAgent.target_kl ends an update at a KL.",
    "lambda": "Set {agent}.gae_lambda.",
    "gae": "GAE is always on. {agent}.gae_lambda = 1 gives plain returns.",
    "entropy": "Set {agent}.entropy_coefficient.",
    "value": "Set {agent}.value_coefficient.",
    "rewards": "Set {agent}.reward_transform = 'scale'.",
    "penalty": _PENALTY,
    **dict.fromkeys(("target", "n_steps", "warm_up"), "Remove it: this agent replays nothing."),
    "epsilon": "This agent samples its policy. Set {agent}.entropy_coefficient to explore.",
    "loss": _NOT_NEEDED,
    "capacity": f"{_ROLLOUT} With a replay buffer, set ReplayBuffer.capacity.",
}
_ACKTR = _PPO | {
    "rate": "Set Kfac.learning_rate.",
    "norm": "Set Kfac.kl_clip, which bounds the KL of a step.",
    "ratio": "Set Kfac.kl_clip, which bounds the KL of a step.",
    "value_clipping": _ONLY_PPO,
    "value": "Set AcktrAgent.critic_learning_rate, since the critic has steps of its own.",
    "kl": "There is no KL penalty. A step is sized to a KL of half of Kfac.kl_clip.",
}
_REPLAY = _PPO | {
    **dict.fromkeys(("ratio", "value_clipping", "kl"), _ONLY_PPO),
    **dict.fromkeys(("lambda", "gae"), "There is no GAE. Set {agent}.n_steps."),
    "memory": "This agent is not recurrent. Set Preprocessing.frame_stack.",
    "rewards": "Rewards are not scaled. {agent}.reward_transform = 'sign' takes their sign.",
    "penalty": "Set {agent}.optimizer = @MomentumSgd(), which has a weight_decay.",
    "capacity": "Set ReplayBuffer.capacity.",
    "target": "The target network is copied whole. Set {agent}.target_period.",
    "n_steps": "Set {agent}.n_steps.",
    "warm_up": "Set {agent}.warm_up_steps.",
}
_BY_AGENT = {
    "RndPpoAgent": _PPO,
    "AcktrAgent": _ACKTR,
    "DqnAgent": _REPLAY
    | {
        "widths": "Set DqnNetwork.hidden_sizes.",
        "networks": "Set DqnNetwork.encoder_fn, or DqnNetwork.hidden_sizes.",
        "entropy": "There is no entropy bonus. Set DqnAgent.epsilon to explore.",
        "epsilon": "Set DqnAgent.epsilon and DqnAgent.epsilon_decay_steps.",
        "loss": "Set DqnAgent.head, and for the scalar head DqnAgent.huber.",
        "value": "Remove it: the value's loss is the only one.",
    },
    "EfficientZeroAgent": _REPLAY
    | {
        "widths": "Set WorldModel.hidden_size.",
        "networks": "Set WorldModel.encoder_fn, or WorldModel.hidden_size.",
        "entropy": "Remove it: there is no entropy bonus, since the search explores.",
        "epsilon": "Remove it: the search explores.",
    },
}

SUCCESSORS = {
    "env_load_fn": "Give train_eval.env_name a function that makes one environment.",
    "collect_episodes_per_iteration": _ROLLOUT,
    "replay_buffer_capacity": "{capacity}",
    "norm_init_episodes": "Set RndBonus.warm_up_steps, which counts steps.",
    "actor_fc_layers": "{widths}",
    "value_fc_layers": "{widths}",
    "lstm_size": "{memory}",
    "learning_rate": "{rate}",
    "eval_interval": "Set train_eval.eval_interval_steps.",
    "train_checkpoint_interval": _CHECKPOINTS,
    "policy_checkpoint_interval": _CHECKPOINTS,
    "log_interval": _LOGS,
    "summary_interval": _LOGS,
    "summaries_flush_secs": _LOGS,
    "use_tf_functions": _NOT_NEEDED,
    "debug_summaries": _DIAGNOSTICS,
    "summarize_grads_and_vars": _DIAGNOSTICS,
    "actor_net": "{networks}",
    "value_net": "{networks}",
    "greedy_eval": "Set train_eval.eval_greedy.",
    "importance_ratio_clipping": "{ratio}",
    "lambda_value": "{lambda}",
    "discount_factor": "Set {agent}.gamma.",
    "entropy_regularization": "{entropy}",
    "policy_l2_reg": "{penalty}",
    "value_function_l2_reg": "{penalty}",
    "shared_vars_l2_reg": "{penalty}",
    "value_pred_loss_coef": "{value}",
    "use_gae": "{gae}",
    "use_td_lambda_return": "{gae}",
    "normalize_rewards": "{rewards}",
    "reward_norm_clipping": "{rewards}",
    "log_prob_clipping": _NOT_NEEDED,
    "kl_cutoff_factor": "{kl}",
    "kl_cutoff_coef": "{kl}",
    "initial_adaptive_kl_beta": "{kl}",
    "adaptive_kl_target": "{kl}",
    "adaptive_kl_tolerance": "{kl}",
    "gradient_clipping": "{norm}",
    "value_clipping": "{value_clipping}",
    "check_numerics": "Steps that are not finite are always caught.",
    "compute_value_and_advantage_in_train": _NOT_NEEDED,
    "update_normalizers_in_train": _NOT_NEEDED,
    "aggregate_losses_across_replicas": _NOT_NEEDED,
    **dict.fromkeys(("q_network", "target_q_network"), "{networks}"),
    **dict.fromkeys(("epsilon_greedy", "boltzmann_temperature"), "{epsilon}"),
    **dict.fromkeys(("target_update_period", "target_update_tau"), "{target}"),
    **dict.fromkeys(("emit_log_probability", "training_data_spec"), _NOT_NEEDED),
    "fc_layer_params": "{widths}",
    "n_step_update": "{n_steps}",
    "initial_collect_steps": "{warm_up}",
    "td_errors_loss_fn": "{loss}",
    "reward_scale_factor": "{rewards}",
    "num_iterations": "Set train_eval.num_environment_steps.",
    "observation_and_action_constraint_splitter": "Put the mask in a field named action_mask.",
}
"""The advice for each name. What is in braces depends on the agent."""

_OF_OUR_OWN = {
    "AcktrAgent.fit_step": "Remove it: every step is now fitted to its measured KL.",
    "AcktrAgent.target_kl": "Set Kfac.kl_clip to twice that KL.",
    "RndBonus.optimizer": "Remove it: the predictor is trained with Adam.",
    "Kfac.nesterov": "Remove it. Set Kfac.scaling = 'adam' if it chose that scaling.",
    "Kfac.patches_per_sample": "Remove it: a convolution's factor takes 4 patches of each image.",
    "Kfac.wide_input": "Remove it: a wide map always gets a Kronecker product.",
    "Kfac.wide_output_rank": "Remove it: a layer with a wide input keeps 64 output eigenvalues.",
    **{
        f"Kfac.{name}": "Keras's options are taken only in Python, and not by an agent's Kfac."
        for name in ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema")
    },
}

_GUIDE = "docs/migrating.md lists the other names."
_DROP_IN = " RndPpoClipAgent takes the keywords of stock PPO."
_in_use = contextvars.ContextVar("agent_in_use", default="RndPpoAgent")


@contextlib.contextmanager
def for_agent(agent: str) -> Iterator[None]:
    """In this block, advice on a name that is none of our agents' is for this agent."""
    token = _in_use.set(agent)
    try:
        yield
    finally:
        _in_use.reset(token)


def advice(owner: str, argument: str) -> str | None:
    """What to do about `owner.argument`, if it is another library's name or a former one."""
    if fix := _OF_OUR_OWN.get(f"{owner.rpartition('.')[2]}.{argument}"):
        return fix
    if argument not in SUCCESSORS or not (owner.endswith(("Agent", "train_eval")) or not owner):
        return None
    candidates = (owner.rpartition(".")[2], _in_use.get(), "RndPpoAgent")
    agent = next(name for name in candidates if name in _BY_AGENT)
    fix = SUCCESSORS[argument].format(agent=agent, **_BY_AGENT[agent]).format(agent=agent)
    return f"{fix} {_GUIDE}"


def refuse_keywords(agent_class: type, keywords: Iterable[str]) -> None:
    """Raises for a keyword with a successor that no constructor of the class takes."""
    ours = (each.__name__ for each in agent_class.__mro__ if each.__name__ in _BY_AGENT)
    owner = next(ours, "Agent")
    for keyword in keywords:
        if (fix := advice(owner, keyword)) and not _takes(agent_class, keyword):
            swap = _DROP_IN if agent_class.__name__ == "RndPpoAgent" else ""
            raise ConfigError(f"{agent_class.__name__} takes no {keyword}. {fix}{swap}")


def _takes(agent_class: type, keyword: str) -> bool:
    own = [each for each in agent_class.__mro__ if not each.__module__.startswith("tf_agents.")]
    constructors = [vars(each)["__init__"] for each in own if "__init__" in vars(each)]
    return any(keyword in inspect.signature(each).parameters for each in constructors)
