"""Models that earlier releases saved tell Keras to look for their optimiser in this module."""

from tfa_ext.kfac.optimizer import CompiledKfac

__all__ = ["CompiledKfac"]
