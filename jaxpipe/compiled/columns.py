"""Following some ranges of an array's last dimension through a compiled program.

Small collectives travel as one. Say a flag and a loss are concatenated, all-reduced, and sliced
apart again. If only the loss differs between ranks, that is column 1 of the whole, and the slice
[0:1] has none of it.
"""

from collections.abc import Sequence

from jaxpipe.compiled.hlo import Instruction, numbers

Ranges = tuple[range, ...]

_KEEP_COLUMNS = "all-gather", "all-reduce", "convert", "reduce-scatter"


def width(op: Instruction) -> int | None:
    """The length of the last dimension, if the result is one array that has any."""
    return op.arrays[0].shape[-1] if len(op.arrays) == 1 and op.arrays[0].shape else None


def follow(
    op: Instruction, operands: Sequence[Instruction], marked: Sequence[Ranges]
) -> Ranges | None:
    """The columns that `op` computes from the `marked` ones of its operands, or None for any."""
    opcode, last = op.opcode.removesuffix("-start"), len(operands[0].arrays[0].shape) - 1
    is_along_last = numbers(op.find(r"\bdimensions=\{(\d+)\}")) == (last,)
    if opcode == "concatenate" and is_along_last:
        return _concatenated(operands, marked)
    if len(operands) > 1:
        return None
    if opcode == "slice" and (bounds := op.find(r"\[(\d+:\d+)\]\}")):
        return _sliced(marked[0], *numbers(bounds))
    if (opcode in _KEEP_COLUMNS and not is_along_last) or _is_view_by_rows(op, operands[0]):
        return marked[0]
    return None


def _concatenated(operands: Sequence[Instruction], marked: Sequence[Ranges]) -> Ranges:
    found, start = [], 0
    for operand, columns in zip(operands, marked, strict=True):
        found += [range(start + each.start, start + each.stop) for each in columns]
        start += operand.arrays[0].shape[-1]
    return tuple(found)


def _sliced(marked: Ranges, start: int, stop: int) -> Ranges:
    clipped = [range(max(x.start, start) - start, min(x.stop, stop) - start) for x in marked]
    return tuple(each for each in clipped if len(each) > 0)


def _is_view_by_rows(op: Instruction, operand: Instruction) -> bool:
    """Whether `op` reshapes all but the last dimension, which is innermost in memory throughout."""
    if op.opcode not in ("bitcast", "reshape") or width(op) != width(operand):
        return False
    return all(x.layouts[0][:1] == (len(x.arrays[0].shape) - 1,) for x in (op, operand))
