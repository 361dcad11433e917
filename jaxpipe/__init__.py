"""Turn a JAX train step into a pipelined, sharded program with one decorator."""

from jaxpipe.errors import JaxpipeError, JaxpipeWarning
from jaxpipe.pipeline.microbatch import microbatched, value_and_grad
from jaxpipe.pipeline.primitives import boundary
from jaxpipe.precision import autocast, loss_scaled
from jaxpipe.report import Plan
from jaxpipe.runtime.checkpoints import restore, save
from jaxpipe.runtime.mesh import make_mesh
from jaxpipe.runtime.transfer import gather, reshard
from jaxpipe.schedules import Schedule
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules import register_rule
from jaxpipe.sharding.specs import rules, shard
from jaxpipe.step import Step, parallelize

__all__ = [
    "JaxpipeError",
    "JaxpipeWarning",
    "Plan",
    "Rule",
    "Schedule",
    "Step",
    "autocast",
    "boundary",
    "gather",
    "loss_scaled",
    "make_mesh",
    "microbatched",
    "parallelize",
    "register_rule",
    "reshard",
    "restore",
    "rules",
    "save",
    "shard",
    "value_and_grad",
]
