"""The default bonus with a part of it taken away."""

import gin

import tfa_ext


@gin.configurable
class CountAlone(tfa_ext.RndBonus):
    """Every observation has the same error, so only the weight of its rarest new part is left."""

    def novelty_of(self, observation):
        return 0 * super().novelty_of(observation) + 1
