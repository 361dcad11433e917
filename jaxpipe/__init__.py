"""Turn a JAX train step into a pipelined, sharded program with one decorator."""

from jaxpipe.api.annotations import as_kernel, boundary, shard
from jaxpipe.api.microbatch import microbatched, value_and_grad
from jaxpipe.api.search import search
from jaxpipe.api.step import Step, parallelize
from jaxpipe.errors import JaxpipeError, JaxpipeWarning
from jaxpipe.frontend.specs import rules
from jaxpipe.ir.program import Op, Value
from jaxpipe.precision import autocast, loss_scaled
from jaxpipe.report import Plan
from jaxpipe.runtime.checkpoints import restore, save
from jaxpipe.runtime.mesh import make_mesh
from jaxpipe.runtime.transfer import gather, reshard
from jaxpipe.schedules import Schedule
from jaxpipe.searching import Candidate, Candidates
from jaxpipe.sharding.rule import Rule, Shard
from jaxpipe.sharding.rules import register_rule
from jaxpipe.target.hardware import Hardware

__all__ = [
    "Candidate",
    "Candidates",
    "Hardware",
    "JaxpipeError",
    "JaxpipeWarning",
    "Op",
    "Plan",
    "Rule",
    "Schedule",
    "Shard",
    "Step",
    "Value",
    "as_kernel",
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
    "search",
    "shard",
    "value_and_grad",
]
