"""Building state where it will live, so that no device ever holds all of it.

Each rank runs the part of the user's function that its own leaves need. Most of that is random
draws, and XLA takes a tenth of a second to compile each. But in

    [0.02 * jax.random.normal(key, (64, 64)) for key in jax.random.split(seed, 30)]

the 30 draws differ only in their keys. So the keys are computed first, op by op, and a draw that
occurs several times is compiled once, as a function of its key. All the rest is one more program.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxpipe.ir import compat
from jaxpipe.ir.analysis import DisjointSets, program_signature
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.memories import HOST_KIND, in_host
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, free_values, prune
from jaxpipe.runtime import caching, shards, transfer

_SMALL = 2**16
"""Entries. Every process computes the keys on one device, so they come from no larger array."""


class _Piece(NamedTuple):
    """A function of keys, and the `positions` of its results among the state's leaves."""

    program: Program
    positions: list[int]


def result_types(program: Program) -> list[jax.ShapeDtypeStruct]:
    """The types of the results of `program`. Only a sharding can say that one is in host memory."""
    found = in_host(program)
    host = compat.on_one_device(jax.local_devices()[0], HOST_KIND) if found else None
    return [v.struct.update(sharding=host) if v in found else v.struct for v in program.outputs]


def initialize(program: Program, shardings: Sequence[NamedSharding]) -> list[jax.Array]:
    """The results of `program`, which has no inputs. Each rank computes only its own."""
    keys = _compute_keys(program)
    leaves: dict[int, jax.Array] = {}
    by_mesh: dict[Any, list[int]] = defaultdict(list)
    for i, (value, sharding) in enumerate(zip(program.outputs, shardings, strict=True)):
        op = program.producers[value]
        if isinstance(op, Constant) and value.ndim:  # Loaded, not computed: it needs no compiling.
            [leaves[i]] = transfer.put([op.value], [sharding])
        else:
            by_mesh[sharding.mesh].append(i)

    after_keys = tuple(op for op in program.ops if keys.keys().isdisjoint(op.outputs))
    for positions in by_mesh.values():
        outputs = {i: program.outputs[i] for i in positions}
        ops = prune(Program((), after_keys, tuple(outputs.values()))).ops
        for equal in _equal_pieces(ops, outputs, shardings):
            run = _compile(equal[0].program, [shardings[i] for i in equal[0].positions])
            for piece in equal:
                results = run(*(keys[key] for key in piece.program.inputs))
                leaves.update(zip(piece.positions, results, strict=True))
    return [leaves[i] for i in range(len(shardings))]


def _compute_keys(program: Program) -> dict[Value, np.ndarray]:
    """The data of each key that `program` draws with, if it comes from small arrays alone."""
    small: set[Value] = set()
    keys: dict[Value, None] = {}
    for op in program.ops:
        if op.name == "random_bits" and op.inputs[0] in small:
            made_together = program.producers[op.inputs[0]].outputs
            if all(value.is_key for value in made_together):
                keys |= dict.fromkeys(made_together)
        is_on_devices = isinstance(op, Constant) and transfer.is_placed(op.value)
        is_local = small.issuperset(op.inputs) and not (op.effect or op.bodies or is_on_devices)
        if is_local and all(value.size <= _SMALL for value in op.outputs):
            small.update(op.outputs)
    with caching.only_if_safe():
        arrays = evaluate(Program((), tuple(ancestors(program.ops, keys)), tuple(keys)))
        return {key: np.asarray(shards.raw(array)) for key, array in zip(keys, arrays, strict=True)}


def _equal_pieces(
    ops: Sequence[Op], outputs: Mapping[int, Value], shardings: Sequence[NamedSharding]
) -> list[list[_Piece]]:
    """Splits `ops` into lists of equal pieces, which share only keys, and a piece with the rest."""
    keys = set(free_values(ops))
    connected = DisjointSets()
    for op in ops:
        connected.join([op, *op.outputs, *(value for value in op.inputs if value not in keys)])
    ops_of, positions_of = defaultdict(list), defaultdict(list)
    for op in ops:
        ops_of[connected.find(op)].append(op)
    for i, value in outputs.items():
        positions_of[connected.find(value)].append(i)

    def piece_of(own_ops: Sequence[Op], positions: list[int]) -> _Piece:
        results = tuple(outputs[i] for i in positions)
        made = {value for op in own_ops for value in op.outputs}
        inputs = dict.fromkeys([*free_values(own_ops), *(x for x in results if x not in made)])
        return _Piece(Program(tuple(inputs), tuple(own_ops), results), positions)

    by_code: dict[Hashable, list[_Piece]] = defaultdict(list)
    for root, positions in positions_of.items():
        piece = piece_of(ops_of[root], positions)
        if piece.program.inputs:
            places = tuple(shardings[i] for i in positions)
            by_code[program_signature(piece.program), places].append(piece)
    found = [pieces for pieces in by_code.values() if len(pieces) > 1]

    taken_ops, taken_positions = set[Op](), set[int]()
    for piece in itertools.chain(*found):
        taken_ops.update(piece.program.ops)
        taken_positions.update(piece.positions)
    other_ops = [op for op in ops if op not in taken_ops]
    other_positions = [i for i in outputs if i not in taken_positions]
    if other_ops or other_positions:
        found.append([piece_of(other_ops, other_positions)])
    return found


def _compile(program: Program, shardings: Sequence[NamedSharding]) -> Any:
    """`program` as a function of its keys' data, which leaves its results on `shardings`."""

    def build(*data: jax.Array) -> list[Any]:
        return evaluate(program, *map(shards.typed, data, (key.struct for key in program.inputs)))

    with caching.only_if_safe(shardings) as options:
        jitted = jax.jit(build, out_shardings=list(shardings))
        return jitted.lower(*(shards.raw(key.struct) for key in program.inputs)).compile(options)
