"""A call of a `jax.experimental.custom_partitioning` function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.program import Op, Program


@dataclass(frozen=True, eq=False, kw_only=True)
class Partitioned(Op):
    """A function that says itself how it splits. Its body is that function on whole arrays.

    `params["sharding_rule"]` relates its arrays' dimensions, and the callback `params["partition"]`
    gives the function for one device's parts. If those are of no use, the body's ops are split.

    Attributes:
      platform: The platform for which to import what the callback gives.
    """

    platform: str | None

    @staticmethod
    def of(op: Op, body: Program, platform: str | None) -> "Partitioned":
        """`body` takes the place of the parameter `call`, by which equal calls would differ."""
        params = {key: value for key, value in op.params.items() if key != "call"}
        return op.specialized(Partitioned, params=params, platform=platform).with_bodies(body)

    @property
    def has_rule(self) -> bool:
        return self.params["sharding_rule"] is not None

    def without_rule(self) -> "Partitioned":
        """The op as a mere call, whose body a pass may take apart."""
        return replace(self, params={**self.params, "sharding_rule": None})

    def run(self, *args: Any) -> Sequence[Any]:
        return self.calling(self.body, *args)

    def calling(self, body: Program, *args: Any) -> Sequence[Any]:
        """The op's results, with `body` as its function."""
        call = jax.make_jaxpr(partial(evaluate, body))(*args)
        is_closed = not call.consts  # The primitive takes no other.
        return self.bind(*args, call=call) if self.has_rule and is_closed else evaluate(body, *args)
