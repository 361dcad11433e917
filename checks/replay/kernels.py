"""The time of a kernel on an H100: its products or its bytes, whichever takes longer."""

import math
from collections.abc import Mapping

from jaxpipe.compiled.hlo import Instruction, Module, numbers

PEAK_FLOPS = 990e12
SUSTAINED_FLOPS = 700e12
"""The rate of a product that keeps all cores busy, whatever its type."""
CORES, TILE = 132, 128 * 128
"""Each core computes one tile of a product's result at a time."""
MEMORY_BANDWIDTH = 2.8e12
LAUNCH_SECONDS = 2e-6
EXPOSED = 1 / 3
"""A product reads and writes a tile's result after that tile's sums, so other tiles can hide only
part of that. `SUSTAINED_FLOPS` covers writing it in 16 bits. Of any more bytes, this share is
assumed to add to the time."""

PRODUCTS, OTHER_KERNELS = "products", "other kernels"

Computation = Mapping[str, Instruction]
"""Instructions by name."""

_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}
"""The ops that write into their first operand in place, and which operand they write there."""
_SLICES = "slice", "dynamic-slice", "gather"


def by_name(module: Module, computation: str) -> Computation:
    return {each.name: each for each in module.computations[computation]}


def time_kernel(op: Instruction, around: Computation, module: Module) -> tuple[str, float]:
    """The cause and the seconds of `op`, which stands in `around`. Most ops launch nothing."""
    if op.opcode == "fusion":
        fused = by_name(module, op.called("calls"))
        flops = sum(_flops(each, fused) for each in fused.values())
        nbytes = _fusion_bytes(fused, module.root(op.called("calls")))
    elif op.opcode in ("dot", "copy", "sort") or "cub" in _library_call(op):  # cuBLAS or CUB.
        flops = _flops(op, around)
        # The second result of a call of cuBLAS is its workspace, of which it touches little.
        nbytes = op.arrays[0].nbytes if flops else bytes_of(op)
        nbytes += sum(bytes_of(around[name]) for name in op.operands)
    else:
        return OTHER_KERNELS, 0.0
    arithmetic = flops / SUSTAINED_FLOPS
    if flops:
        arithmetic += EXPOSED * _beyond_16_bits(op, around) / MEMORY_BANDWIDTH
    seconds = LAUNCH_SECONDS + max(arithmetic, nbytes / MEMORY_BANDWIDTH)
    return PRODUCTS if flops else OTHER_KERNELS, seconds


def _beyond_16_bits(product: Instruction, around: Computation) -> int:
    """The further bytes of a wider result, and of the array that cuBLAS adds it to."""
    result = product.arrays[0]
    addends = product.operands[2:] if _library_call(product) else ()
    nbytes = result.nbytes + sum(bytes_of(around[name]) for name in addends)
    return max(nbytes - 2 * math.prod(result.shape), 0)


def bytes_of(op: Instruction) -> int:
    return sum(array.nbytes for array in op.arrays)


def _library_call(op: Instruction) -> str:
    return (op.find(r'custom_call_target="(.*?)"') or "").lower()


def _flops(op: Instruction, around: Computation) -> int:
    """A product multiplies and adds once for each entry of its result and each term of its sum.

    Cores that idle in its last wave of tiles count too. With very few tiles, they share the sum.
    """
    if op.opcode == "dot":
        summed = op.find(r"lhs_contracting_dims=\{(.*?)\}")
    elif _library_call(op).startswith("__cublas"):
        summed = op.find(r'"lhs_contracting_dimensions":\[(.*?)\]')
    else:
        return 0
    left = around[op.operands[0]].arrays[0]
    terms = math.prod(left.shape[dimension] for dimension in numbers(summed))
    entries = math.prod(op.arrays[0].shape)
    in_whole_waves = entries + -entries % (CORES * TILE)
    return 2 * min(in_whole_waves, 2 * entries) * terms


def _fusion_bytes(fused: Computation, root: Instruction) -> int:
    """What a fusion reads and writes. A slice or an update in place counts only its part."""

    def read(x: Instruction) -> int:
        total = bytes_of(x) if x is root else 0
        for reader in fused.values():
            if x.name not in reader.operands:
                continue
            if reader.opcode == "bitcast":
                total += read(reader)
            elif reader.opcode in _SLICES:
                total += bytes_of(reader)
            elif reader.opcode not in _UPDATE_OPERAND or reader.operands[0] != x.name:
                total += bytes_of(x)
        return min(total, bytes_of(x))

    def written(x: Instruction) -> int:
        if x.opcode in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in x.operands)
        if x.opcode in _UPDATE_OPERAND:
            return bytes_of(fused[x.operands[_UPDATE_OPERAND[x.opcode]]])
        return bytes_of(x)

    return written(root) + sum(read(x) for x in fused.values() if x.opcode == "parameter")
