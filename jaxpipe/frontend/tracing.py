"""Tracing a user's step on the types of its arguments."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec
from jax.tree_util import GetAttrKey

from jaxpipe.errors import JaxpipeError, warn
from jaxpipe.frontend.feedback import find_successors
from jaxpipe.frontend.marked import ArgumentKey, Marked
from jaxpipe.frontend.meshes import Ambient, ambient_choices, trace_under
from jaxpipe.frontend.options import Options
from jaxpipe.frontend.settings import Settings, current_settings, is_debugging
from jaxpipe.ir.analysis import program_signature
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import HOST_KIND, copied, is_host_type, is_offload
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import rewrite
from jaxpipe.trees import (
    Structure,
    argument_names,
    in_signature_order,
    is_array,
    named_leaves,
    slashed,
)

_LARGE_CONSTANT = 2**20
"""Bytes. A step that closes over an array of this size gets a warning."""


@dataclass(frozen=True)
class Call:
    """The types of a step's arguments. Two calls that are equal trace alike.

    Attributes:
      fn: The undecorated step.
      tree: The structure of `(args, kwargs)`, with None for each static argument. The keywords are
        in the order of the signature, since the guesses at the batch and the state go by position.
      types: The shape, dtype and weakness of each leaf.
      static: The position or keyword, type and value of each static argument.
      settings: Stands for those of JAX's settings that change what a function computes.
      debugging: Whether JAX looks for NaNs or infinities. Nothing is donated then, as under
        `jax.jit`, so that the step can be run again to find their source.
      in_host: The positions of the leaves that are in host memory. Like their layouts, it decides
        which of the programs for a type of call serves.
    """

    fn: Callable[..., Any] = field(compare=False)
    tree: Structure
    types: tuple[tuple[tuple[int, ...], Any, bool], ...]
    static: tuple[tuple[ArgumentKey, type, Any], ...]
    settings: Settings
    debugging: bool
    in_host: frozenset[int] = field(compare=False)

    @cached_property
    def abstract(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.tree.unflatten([Value(*each).struct for each in self.types])

    @property
    def static_values(self) -> dict[ArgumentKey, Any]:
        return {key: value for key, _, value in self.static}

    @property
    def keys(self) -> list[ArgumentKey]:
        """The position or the keyword of each of `arguments`."""
        args, kwargs = self.abstract
        return [*range(len(args)), *kwargs]

    @property
    def arguments(self) -> list[tuple[str, Any]]:
        """Each argument, abstract, with the name that `fn` gives it. Keywords come last."""
        args, kwargs = self.abstract
        return [*zip(argument_names(self.fn, len(args)), args, strict=True), *kwargs.items()]


@dataclass(frozen=True)
class Leaf:
    """An input of a step's program.

    Attributes:
      name: For messages, such as "params['w']".
      path: For patterns, such as "layers/3/w".
      argument: The position of the argument that it is in.
    """

    name: str
    path: str
    argument: int


@dataclass(frozen=True)
class Traced:
    """A step as a program on flat arrays.

    Attributes:
      program: The step, with its layers rolled if that has been done.
      as_written: The step with each layer's own ops. It has the same inputs and outputs.
      leaves: What each input of the program is.
      result_tree: The structure of the step's result, whose leaves are the program's outputs.
      mesh: The ambient mesh of the trace. Whatever traces parts of the program again needs it too.
      host_inputs: The positions of the inputs that the program takes in host memory.
      host_outputs: Those of the outputs that it returns there.
    """

    program: Program
    as_written: Program
    leaves: Sequence[Leaf]
    result_tree: Structure
    mesh: AbstractMesh | None
    host_inputs: frozenset[int]
    host_outputs: frozenset[int]

    def computes_as(self, other: "Traced") -> bool:
        """Whether two traces of one type of call gave the same step. False may mean unknown."""
        if (self.result_tree, self.host_inputs) != (other.result_tree, other.host_inputs):
            return False
        return program_signature(self.as_written) == program_signature(other.as_written)


def trace_step(
    fn: Callable[..., Any], call: Call, options: Options, specs: Sequence[PartitionSpec]
) -> Traced:
    """The program of `fn`, on the leaves of `call`, whose types have `specs` on Explicit axes.

    State that the step returns in host memory is taken there too, wherever it is now. So it is
    built there, and the second call needs no new program.
    """
    choices = ambient_choices(options.target, specs)
    traced, ambient = _trace(fn, call, call.in_host, options, choices)
    if not traced.host_outputs:
        return traced
    trees, has_loop = (call.tree, traced.result_tree), bool(traced.program.find(Loop))
    successors = find_successors(traced.program, *trees, has_loop=has_loop, scalars=True)
    in_host = call.in_host.union(successors[i] for i in traced.host_outputs if i in successors)
    if in_host == call.in_host:
        return traced
    try:
        again, _ = _trace(fn, call, in_host, options, [ambient])
    except (TypeError, ValueError):  # The step doesn't fetch it, so it can't be fed back as it is.
        return traced
    return again if again.host_outputs == traced.host_outputs else traced


def _trace(
    fn: Callable[..., Any],
    call: Call,
    in_host: frozenset[int],
    options: Options,
    choices: Sequence[Ambient],
) -> tuple[Traced, Ambient]:
    """`trace_step`, with the leaves at the positions `in_host` typed as in host memory."""
    outputs: list[bool] = []

    def flat(*leaves: Any) -> Any:
        typed = [copied(x, to_host=True) if i in in_host else x for i, x in enumerate(leaves)]
        args, kwargs = call.tree.unflatten(typed)
        boxes = _attributes((args, kwargs))
        given, keywords = with_arguments(args, kwargs, call.static_values)
        result = fn(*given, **keywords)
        _refuse_lost_mutation(fn, boxes, (args, kwargs), result)
        outputs[:] = map(_is_in_host, jax.tree.leaves(result))
        return result

    types, platform = jax.tree.leaves(call.abstract), options.target.platform.name
    keep_marks = options.microbatches is not None or callable(options.remat)
    program, result, ambient = trace_under(choices, flat, types, platform, keep_marks)
    leaves = []
    for position, (name, argument) in enumerate(call.arguments):
        for path, _ in jax.tree.leaves_with_path(argument):
            leaves.append(Leaf(name + jax.tree_util.keystr(path), slashed(path) or name, position))
    if in_host:  # The copies in `flat` were only for the types.
        given = {program.inputs[i] for i in in_host}
        program = rewrite(
            program, lambda _, op: op.inputs if is_offload(op) and op.inputs[0] in given else None
        )
    program, tree = _with_constants_on_host(program), jax.tree.structure(result)
    host_outputs = frozenset(i for i, flag in enumerate(outputs) if flag)
    return Traced(program, program, leaves, tree, ambient.mesh, in_host, host_outputs), ambient


def _is_in_host(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and is_host_type(jax.typeof(leaf))


def _attributes(tree: Any) -> dict[Any, Any]:
    """The leaves that are attributes of objects, which a function can set in place."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {path: leaf for path, leaf in leaves if isinstance(path[-1], GetAttrKey)}


def _refuse_lost_mutation(fn: Any, before: dict[Any, Any], arguments: Any, result: Any) -> None:
    """Refuses a step that sets an attribute of an argument, and doesn't return the new value."""
    returned = set(map(id, jax.tree.leaves(result)))
    for path, leaf in _attributes(arguments).items():
        if leaf is not before.get(path, leaf) and id(leaf) not in returned:
            position = getattr(path[1], "idx", None)
            names = argument_names(fn, len(arguments[0]))
            name = path[1].key if position is None else names[position]
            raise JaxpipeError(
                f"The step changes {name}{jax.tree_util.keystr(path[2:])} in place, and doesn't "
                f"return it, so the change would be lost. Return {name}, and pass it back in."
            )


def _with_constants_on_host(program: Program) -> Program:
    def convert(op: Op) -> Op:
        if isinstance(op, Constant):
            return _on_host(op)
        return op.with_bodies(*map(_with_constants_on_host, op.bodies)) if op.bodies else op

    return program.with_ops([convert(op) for op in program.ops])


def _on_host(constant: Constant) -> Op:
    """An array that the step closes over becomes part of the program, whatever device it is on."""
    array, [value] = constant.value, constant.outputs
    if isinstance(array, jax.core.Tracer):
        raise JaxpipeError(
            "The step closes over a traced value. Call it outside jit, grad and vmap."
        )
    if value.nbytes >= _LARGE_CONSTANT:
        warn(
            f"The step closes over a {value.dtype} array of shape {value.shape} "
            f"({value.nbytes / 2**20:.0f} MiB). It is compiled into the program, whole, on every "
            "device. Pass it as an argument.",
            constant.tag.where,
        )
    if not isinstance(array, jax.Array) or value.is_key:
        return constant
    if not array.is_fully_addressable and not array.is_fully_replicated:
        raise JaxpipeError(
            "The step closes over an array that spans hosts. Pass it as an argument."
        )
    return replace(constant, value=np.asarray(array))


def with_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], new: Mapping[ArgumentKey, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with those of `new` in place of some."""
    positional = tuple(new.get(i, arg) for i, arg in enumerate(args))
    return positional, {name: new.get(name, arg) for name, arg in kwargs.items()}


def describe_call(
    fn: Any, args: Sequence[Any], kwargs: Any, marked_static: Marked
) -> tuple[Call, list[Any]]:
    """The types of a call, and its leaves."""
    keys = marked_static.within(len(args), kwargs)
    static = {key: args[key] if isinstance(key, int) else kwargs[key] for key in keys}
    positional, keywords = with_arguments(args, kwargs, dict.fromkeys(static))
    leaves, tree = jax.tree.flatten((positional, in_signature_order(fn, keywords)))
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise JaxpipeError(
            "A Step is already a whole program, so it can't be called under jit, grad or vmap. "
            "Move that code into the step, or call the plain function, step.__wrapped__."
        )
    try:
        types = tuple([(t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, leaves)])
        fixed = tuple((key, type(value), value) for key, value in static.items())
        hash(fixed)
    except (TypeError, AttributeError, OverflowError) as error:
        raise _bad_argument(fn, args, kwargs, static, error) from None
    if any(type(leaf) is int and not _fits_an_array(leaf) for leaf in leaves):
        raise _bad_argument(fn, args, kwargs, static, OverflowError())
    kinds = [getattr(getattr(leaf, "sharding", None), "memory_kind", None) for leaf in leaves]
    in_host = frozenset([i for i, kind in enumerate(kinds) if kind == HOST_KIND])
    return Call(fn, tree, types, fixed, current_settings(), is_debugging(), in_host), leaves


def _bad_argument(
    fn: Any, args: Sequence[Any], kwargs: Any, static: Collection[ArgumentKey], error: Exception
) -> JaxpipeError:
    args, kwargs = with_arguments(args, kwargs, dict.fromkeys(static))
    named = [*zip(argument_names(fn, len(args)), args, strict=True), *kwargs.items()]
    for name, argument in named:
        for path, leaf in named_leaves(name, argument):
            if type(leaf) is int and not _fits_an_array(leaf):
                return JaxpipeError(
                    f"{path} is {leaf}, which JAX's {jnp.result_type(int)} can't hold. Pass a "
                    "float, or name its argument in static_argnums."
                )
            if not is_array(leaf):
                return JaxpipeError(
                    f"{path} is a {type(leaf).__name__} that JAX can't take as an array. "
                    "Close over it, or name its argument in static_argnums."
                )
    return JaxpipeError(f"Arguments must be arrays, and static ones hashable: {error}.")


def _fits_an_array(number: int) -> bool:
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    return limits.min <= number <= limits.max
