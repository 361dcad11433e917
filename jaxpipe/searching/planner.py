"""Compiling one trace of a step for many meshes and options."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax

from jaxpipe.errors import JaxpipeWarning
from jaxpipe.frontend.layers import with_layers_rolled
from jaxpipe.frontend.marked import static_and_donated
from jaxpipe.frontend.options import Options
from jaxpipe.frontend.tracing import Traced, describe_call, trace_step
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import ShardMap
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Program, Value, gc_paused
from jaxpipe.ir.rewrite import Builder, prune, rewrite
from jaxpipe.passes import compile_step
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report import Plan, make_plan
from jaxpipe.searching.budget import Budget
from jaxpipe.searching.candidates import Candidate
from jaxpipe.searching.request import Request, Setting
from jaxpipe.trees import argnums


@dataclass(frozen=True, eq=False)
class Planned:
    """A setting with its plan, and what `parallelize` would warn of."""

    setting: Setting
    candidate: Candidate
    warned: Sequence[Warning]

    @property
    def plan(self) -> Plan:
        return self.candidate.plan

    @property
    def seconds(self) -> float:
        return self.plan.seconds or 0.0


class Planner:
    """Traces the step of `request`, on a mesh of one device."""

    def __init__(self, request: Request, budget: Budget) -> None:
        self.request, self.budget = request, budget
        self.smallest = dict.fromkeys(request.axes, 1)
        options = self.neutral(self.smallest, microbatches=1)
        static, _ = static_and_donated(request.fn, options)
        if options.split_argnums is not None:
            argnums("split_argnums", options.split_argnums, len(request.args))
        self._call, _ = describe_call(request.fn, request.args, {}, static)
        self._leaves = jax.tree.leaves(self._call.abstract)
        with options.target.platform.entered(), gc_paused():
            self._traced = trace_step(request.fn, self._call, options, [])
        budget.count_trace(self._traced.program)
        with gc_paused():
            layouts = [None] * len(self._leaves)
            self._traced = with_layers_rolled(self._traced, self._call, layouts, options)
        ops = self._traced.program.walk()
        self._holds_mesh = any(isinstance(op, ShardMap | Partitioned) for op in ops)
        self.loops = self._traced.program.find(Loop)

    def neutral(self, sizes: dict[str, int], microbatches: int | None) -> Options:
        """Options that suit any mesh: one chunk on each rank, and no saving of memory.

        A `cut` by counts or pins is for one number of chunks, so it is left out.
        """
        cut = self.request.fixed.get("cut", "auto")
        return self.request.options(
            sizes,
            microbatches=microbatches,
            schedule="eager_1f1b",
            chunks=1,
            cut=cut if isinstance(cut, str | re.Pattern) else "auto",
            span=False,
            remat=False,
            zero_axis=None,
            fsdp_axis=None,
            fsdp_gather="step",
        )

    def compile(
        self, options: Options, until: str = "lower", *, may_give_up: bool = False
    ) -> tuple[Compilation, list[Warning]]:
        """The compilation, and its warnings. A step with a `shard_map` is traced again.

        Raises:
          OutOfTime: If the caller `may_give_up`, and the time is up.
        """
        count = partial(self.budget.count_pass, may_give_up=may_give_up)
        traced = None if self._holds_mesh else self._traced_for(options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", JaxpipeWarning)
            done = compile_step(
                self.request.fn, self._call, self._leaves, options, traced, until, count
            )
        if traced is None:
            self.budget.count_trace(done.traced.program)
        return done, [each.message for each in caught if isinstance(each.message, JaxpipeWarning)]

    def plan(self, setting: Setting, *, may_give_up: bool) -> Planned:
        sizes, keywords = dict(setting.sizes), self.request.keywords(setting)
        options = self.request.options(sizes, **keywords)
        compilation, warned = self.compile(options, may_give_up=may_give_up)
        with gc_paused():
            return Planned(setting, Candidate(sizes, keywords, make_plan(compilation)), warned)

    def _traced_for(self, options: Options) -> Traced:
        keeps_marks = options.microbatches is not None or callable(options.remat)
        program = prune(_copied(self._traced.program, keeps_marks), marks=keeps_marks)
        return replace(self._traced, program=program)


def _copied(program: Program, keeps_names: bool) -> Program:
    """`program` with new bodies, since passes leave notes on those, which are for one mesh.

    Only a loop or a policy has a use for the names of `checkpoint_name`.
    """

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name == "name" and not keeps_names:
            return op.inputs
        bodies = tuple(_copied(body, keeps_names or isinstance(op, Loop)) for body in op.bodies)
        return builder.add(replace(op, bodies=bodies)) if bodies else None

    return rewrite(program, rule)
