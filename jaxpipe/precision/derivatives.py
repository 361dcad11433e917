"""Runs the rules of custom derivatives in mixed precision.

The user's rule is written for the original types, and may never be called. So it is traced on
those types when JAX asks for it, and is then rewritten like any other function.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jax.tree_util import Partial

from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.ops import CustomDerivative
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import select
from jaxpipe.precision.casts import place_casts, with_result_types
from jaxpipe.precision.kinds import Precision
from jaxpipe.precision.needs import UNREAD, Need

Arrays = Sequence[Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedDerivative(CustomDerivative):
    """A `custom_jvp` or `custom_vjp` call whose body has been rewritten.

    Attributes:
      original: The op as it was traced, which holds the user's rule.
      operands: The kinds of its operands, which their tangents share.
      results: Likewise for its results.
      needs: The needs of its results.
      rewrite: From a jaxpr, the kinds of its inputs and the needs of its results, to a program
        in mixed precision and the kinds of its results.
      low: The low type.
    """

    original: Op
    operands: Sequence[Precision]
    results: Sequence[Precision]
    needs: Sequence[Need]
    rewrite: Callable[
        [Any, Sequence[Precision], Sequence[Need]], tuple[Program, Sequence[Precision]]
    ]
    low: Any

    def run(self, *args: Any) -> Arrays:
        def primal(*args: Any) -> Arrays:
            return evaluate(self.body, *args)

        if not self.is_vjp:
            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(lambda *pair: self._jvp(*pair), symbolic_zeros=True)
            return with_jvp(*args)
        with_vjp = jax.custom_vjp(primal)
        with_vjp.defvjp(
            lambda *args: self._forward(args),
            lambda backward, cotangents: backward(cotangents),
            symbolic_zeros=True,
        )
        return with_vjp(*args)

    @property
    def _floats(self) -> list[bool]:
        """Which results have tangents."""
        return [value.is_inexact for value in self.original.outputs]

    def _jvp(self, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The user's JVP rule, traced on the original types and run in mixed precision."""
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        tangents = select(tangents, moving)

        def rule(primals: Arrays, tangents: Arrays) -> Arrays:
            fn = partial(self._call, primals, moving)
            _, tangents, results = jax.jvp(fn, select(primals, moving), tangents, has_aux=True)
            return [*results, *tangents]

        types = _types(primals, self.original.inputs)
        program, _ = self.rewrite(
            jax.make_jaxpr(rule)(types, select(types, moving)),
            [*self.operands, *select(self.operands, moving)],
            [*self.needs, *select(self.needs, self._floats)],
        )
        like = [*self.outputs, *select(self.outputs, self._floats)]
        results = self._evaluate(program, [*primals, *tangents], like)
        zeros = [np.zeros(value.shape, jax.dtypes.float0) for value in self.outputs]
        return results[: len(zeros)], _fill(zeros, self._floats, results[len(zeros) :])

    def _forward(self, args: Arrays) -> tuple[Arrays, Partial]:
        """The results, and the backward pass as a pytree whose leaves are the residuals."""
        primals, moving = [arg.value for arg in args], [arg.perturbed for arg in args]
        count = len(self.outputs)

        def rule(primals: Arrays) -> Any:
            fn = partial(self._call, primals, moving)
            _, pullback, results = jax.vjp(fn, *select(primals, moving), has_aux=True)
            return results, pullback

        types = _types(primals, self.original.inputs)
        jaxpr, (_, pullback) = jax.make_jaxpr(rule, return_shape=True)(types)
        saved, tree = jaxpr.out_avals[count:], jax.tree.structure(pullback)
        program, kinds = self.rewrite(jaxpr, self.operands, [*self.needs, *[UNREAD] * len(saved)])
        results = self._evaluate(program, primals, [*self.outputs, *program.outputs[count:]])

        def backward(residuals: Arrays, cotangents: Arrays) -> tuple[Any, ...]:
            def rule(residuals: Arrays, cotangents: Arrays) -> Arrays:
                return jax.tree.unflatten(tree, residuals)(tuple(cotangents))

            program, _ = self.rewrite(
                jax.make_jaxpr(rule)(saved, select(jaxpr.out_avals[:count], self._floats)),
                [*kinds[count:], *select(self.results, self._floats)],
                [Need(product=True)] * sum(moving),
            )
            args = [*residuals, *map(_instantiate, select(cotangents, self._floats))]
            gradients = self._evaluate(program, args, select(self.inputs, moving))
            return tuple(_fill([None] * len(moving), moving, gradients))

        return results[:count], Partial(backward, results[count:])

    def _call(self, primals: Arrays, moving: Sequence[bool], *moved: Any) -> tuple[Arrays, Arrays]:
        """The original op's results that have tangents, and then all of them."""
        results = self.original.bind(*_fill(primals, moving, moved))
        return select(results, self._floats), results

    def _evaluate(self, program: Program, args: Arrays, like: Sequence[Value]) -> Arrays:
        program = with_result_types(program, [value.dtype for value in like], self.low)
        return evaluate(place_casts(program, self.low), *args)


def _types(arrays: Arrays, originals: Sequence[Value]) -> list[Any]:
    """The types of `arrays`, shardings included, with the dtypes that they had at first."""
    return [jax.typeof(x).update(dtype=v.dtype) for x, v in zip(arrays, originals, strict=True)]


def _fill(defaults: Arrays, where: Sequence[bool], items: Arrays) -> list[Any]:
    """The inverse of `select`: `defaults`, with `items` in the places that `where` marks."""
    rest = iter(items)
    return [next(rest) if flag else default for default, flag in zip(defaults, where, strict=True)]


def _instantiate(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return ad.instantiate_zeros(ad.Zero(cotangent.aval))
    return cotangent
