"""The keywords of TF-Agents' `PPOAgent`, and the settings of `RndPpoAgent` that they stand for."""

import dataclasses
from typing import Any

from tfa_ext import errors
from tfa_ext.keywords import Count, Keywords, Positive, Share, Switch, Weight
from tfa_ext.kfac.choice import names_kfac
from tfa_ext.networks.pair import NetworkPair
from tfa_ext.optimizers.as_given import AsGiven
from tfa_ext.optimizers.first_order import adam

_NO_PENALTY = "0, since there is no KL penalty. target_kl ends an update at a KL"
# Keywords for what this agent lacks: the one value that is accepted, and what to do instead.
_FIXED = {
    "initial_adaptive_kl_beta": (0, _NO_PENALTY),
    "adaptive_kl_target": (0, _NO_PENALTY),
    "adaptive_kl_tolerance": (0, _NO_PENALTY),
    "kl_cutoff_factor": (0, _NO_PENALTY),
    "kl_cutoff_coef": (0, _NO_PENALTY),
    "reward_norm_clipping": (0, "0, since rewards are scaled by the return's spread, not clipped"),
    "aggregate_losses_across_replicas": (True, "True, since replicas make one update together"),
}
# Each setting of `RndPpoAgent` that is set here, and the keyword that sets it.
SET_BY = {
    "clip_ratio": "importance_ratio_clipping",
    "gamma": "discount_factor",
    "entropy_coefficient": "entropy_regularization",
    "value_coefficient": "value_pred_loss_coef",
    "gae_lambda": "lambda_value",
    "reward_transform": "normalize_rewards",
    "network": "actor_net",
    **{name: name for name in ("num_epochs", "num_minibatches", "normalize_observations")},
    **{name: name for name in ("value_clipping", "optimizer")},
}


@dataclasses.dataclass
class StockKeywords(Keywords):
    """In the order of `PPOClipAgent`, and with its defaults, except that the ratio is clipped."""

    owner = "RndPpoClipAgent"
    optimizer: Any = None
    actor_net: Any = None
    value_net: Any = None
    greedy_eval: Switch = True
    importance_ratio_clipping: Positive = 0.2
    lambda_value: Share = 0.95
    discount_factor: Share = 0.99
    entropy_regularization: Weight = 0.0
    policy_l2_reg: Weight = 0.0
    value_function_l2_reg: Weight = 0.0
    shared_vars_l2_reg: Weight = 0.0
    value_pred_loss_coef: Weight = 0.5
    num_epochs: Count = 25
    use_gae: Switch = False
    use_td_lambda_return: Switch = False
    normalize_rewards: Switch = True
    reward_norm_clipping: Weight = 0.0
    normalize_observations: Switch = True
    log_prob_clipping: Weight = 0.0
    _: dataclasses.KW_ONLY  # from here on, the orders of the two stock classes differ
    gradient_clipping: Weight | None = None
    value_clipping: Weight | None = None
    check_numerics: Switch = False
    compute_value_and_advantage_in_train: Switch = True
    update_normalizers_in_train: Switch = True
    aggregate_losses_across_replicas: Switch = True
    debug_summaries: Switch = False
    summarize_grads_and_vars: Switch = False
    name: str | None = None
    initial_adaptive_kl_beta: Weight = 0.0
    adaptive_kl_target: Weight = 0.0
    adaptive_kl_tolerance: Weight = 0.0
    kl_cutoff_factor: Weight = 0.0
    kl_cutoff_coef: Weight = 0.0
    num_minibatches: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for keyword, (value, wanted) in _FIXED.items():
            if getattr(self, keyword) != value:
                raise errors.refuse(self.name_of(keyword), getattr(self, keyword), wanted)
        for keyword in ("actor_net", "value_net"):
            if not callable(getattr(self, keyword)):
                wanted = "a TF-Agents network. RndPpoAgent makes its own"
                raise errors.refuse(self.name_of(keyword), getattr(self, keyword), wanted)

    def translated(self) -> dict[str, Any]:
        """The keywords for `RndPpoAgent`."""
        return {ours: getattr(self, theirs) for ours, theirs in SET_BY.items()} | {
            "gae_lambda": self.lambda_value if self.use_gae else 1.0,
            "reward_transform": "scale" if self.normalize_rewards else "none",
            "network": NetworkPair(self.actor_net, self.value_net),
            "value_clipping": self.value_clipping or None,
            "optimizer": self._optimizer(),
        }

    def _optimizer(self) -> Any:
        if not names_kfac(self.optimizer):
            given = adam(max_gradient_norm=None) if self.optimizer is None else self.optimizer
            return AsGiven(given, self.gradient_clipping, self.name_of("optimizer"))
        if self.gradient_clipping:
            wanted = "None, since Kfac bounds its own steps"
            raise errors.refuse(self.name_of("gradient_clipping"), self.gradient_clipping, wanted)
        return self.optimizer
