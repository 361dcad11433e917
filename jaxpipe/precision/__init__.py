"""Training in 16 bits: mixed precision by rewriting, and dynamic loss scaling."""

from jaxpipe.precision.mixed import autocast
from jaxpipe.precision.scaling import loss_scaled

__all__ = ["autocast", "loss_scaled"]
