"""Training in 16 bits: mixed precision by rewriting, and dynamic loss scaling."""

from jaxpipe.precision.mixed import autocast
from jaxpipe.precision.scaling import LossScaleState, loss_scaled

__all__ = ["LossScaleState", "autocast", "loss_scaled"]
