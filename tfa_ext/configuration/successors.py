"""What replaces each setting of the 2019 RND script and of TF-Agents' stock `PPOAgent`."""

import inspect
from collections.abc import Iterable

from tfa_ext.errors import ConfigError

_WIDTHS = "Set ActorCriticNetwork.hidden_sizes."
_PAIR = "Give both networks to a NetworkPair, as the agent's network."
_CLIPPED = "There is no KL penalty. RndPpoAgent.target_kl ends an update at a KL."
_PENALTY = "Give your own network's layers a kernel_regularizer, which joins the loss."
_ALWAYS_GAE = "GAE is always on. RndPpoAgent.gae_lambda = 1 gives plain returns."
_SCALE = "Set RndPpoAgent.reward_transform = 'scale'."
_CHECKPOINTS = "Set train_eval.checkpoint_interval_secs."
_LOGS = "Set train_eval.log_interval_steps."
_DIAGNOSTICS = "Diagnostics are always logged, and a callback can add more."
_NOT_NEEDED = "Remove it: the agent needs no such setting."

SUCCESSORS = {
    "env_load_fn": "Give train_eval.env_name a function that makes one environment.",
    "actor_fc_layers": _WIDTHS,
    "value_fc_layers": _WIDTHS,
    "lstm_size": "Set train_eval.use_rnns. The GRU takes the last of the hidden_sizes.",
    "learning_rate": "Set Adam.learning_rate, or Kfac.learning_rate for ACKTR.",
    "eval_interval": "Set train_eval.eval_interval_steps.",
    "train_checkpoint_interval": _CHECKPOINTS,
    "policy_checkpoint_interval": _CHECKPOINTS,
    "log_interval": _LOGS,
    "summary_interval": _LOGS,
    "summaries_flush_secs": _LOGS,
    "use_tf_functions": _NOT_NEEDED,
    "debug_summaries": _DIAGNOSTICS,
    "summarize_grads_and_vars": _DIAGNOSTICS,
    "actor_net": _PAIR,
    "value_net": _PAIR,
    "greedy_eval": "Set train_eval.eval_greedy.",
    "importance_ratio_clipping": "Set RndPpoAgent.clip_ratio.",
    "lambda_value": "Set RndPpoAgent.gae_lambda.",
    "discount_factor": "Set RndPpoAgent.gamma.",
    "entropy_regularization": "Set RndPpoAgent.entropy_coefficient.",
    "policy_l2_reg": _PENALTY,
    "value_function_l2_reg": _PENALTY,
    "shared_vars_l2_reg": _PENALTY,
    "value_pred_loss_coef": "Set RndPpoAgent.value_coefficient.",
    "use_gae": _ALWAYS_GAE,
    "use_td_lambda_return": _ALWAYS_GAE,
    "normalize_rewards": _SCALE,
    "reward_norm_clipping": _SCALE,
    "log_prob_clipping": _NOT_NEEDED,
    "kl_cutoff_factor": _CLIPPED,
    "kl_cutoff_coef": _CLIPPED,
    "initial_adaptive_kl_beta": _CLIPPED,
    "adaptive_kl_target": _CLIPPED,
    "adaptive_kl_tolerance": _CLIPPED,
    "gradient_clipping": "Set Adam.max_gradient_norm.",
    "value_clipping": "Set RndPpoAgent.value_clipping.",
    "check_numerics": "Steps that are not finite are always caught.",
    "compute_value_and_advantage_in_train": _NOT_NEEDED,
    "update_normalizers_in_train": _NOT_NEEDED,
    "aggregate_losses_across_replicas": _NOT_NEEDED,
}
_GUIDE = "docs/migrating.md lists the other names."


def advice(owner: str, argument: str) -> str | None:
    """What to do about `owner.argument`, if it is another library's name."""
    if argument in SUCCESSORS and (owner.endswith(("Agent", "train_eval")) or not owner):
        return f"{SUCCESSORS[argument]} {_GUIDE}"
    return None


def refuse_keywords(agent_class: type, keywords: Iterable[str]) -> None:
    """Raises for a keyword of stock `PPOAgent`'s that no constructor of the class takes."""
    for keyword in keywords:
        if (fix := advice("Agent", keyword)) and not _takes(agent_class, keyword):
            raise ConfigError(f"{agent_class.__name__} takes no {keyword}. {fix}")


def _takes(agent_class: type, keyword: str) -> bool:
    own = [each for each in agent_class.__mro__ if not each.__module__.startswith("tf_agents.")]
    constructors = [vars(each)["__init__"] for each in own if "__init__" in vars(each)]
    return any(keyword in inspect.signature(each).parameters for each in constructors)
