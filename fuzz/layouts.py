"""Drawing a mesh, and the specs of a step's arguments."""

import math
from collections.abc import Sequence

from fuzz.blocks import BLOCKS
from fuzz.case import Case, Spec
from fuzz.dice import Dice

DEVICES = 8
LAYOUTS = {
    "none": 1,
    "data": 2,
    "tensor": 3,
    "sequence": 2,
    "context": 2,
    "fsdp": 2,
    "arbitrary": 4,
}


def draw_mesh(dice: Dice) -> dict[str, int]:
    ranks = dice.weighted({0: 2, 1: 1, 2: 9, 3: 3, 4: 3})
    mesh = {"pipe": ranks} if ranks else {}
    for axis in dice.shuffled(["data", "model"]):
        room = DEVICES // math.prod(mesh.values())
        if dice.chance(0.75) or not mesh:
            mesh[axis] = dice.pick(n for n in [1, *[2] * 8, 3, 4, 4] if n <= room)
    return dict(dice.shuffled(mesh.items()))


def any_spec(dice: Dice, mesh: dict[str, int], ndim: int) -> Spec:
    dims: list[tuple[str, ...]] = [()] * ndim
    for axis in dice.shuffled(mesh):
        if axis != "pipe" and ndim and dice.chance(0.7):
            dims[dice.pick(range(ndim))] += (axis,)
    return tuple(dims)


def on_mesh(spec: Spec, mesh: dict[str, int]) -> Spec:
    return tuple(tuple(axis for axis in axes if axis in mesh) for axes in spec)


def dividing(spec: Sequence[tuple[str, ...]], shape: Sequence[int], mesh: dict[str, int]) -> Spec:
    """`spec`, less the axes that wouldn't divide their dimension."""
    each = zip(shape, spec, strict=True)
    return tuple(
        () if size % math.prod(mesh[axis] for axis in axes) else axes for size, axes in each
    )


def draw_specs(dice: Dice, case: Case) -> dict[str, Spec]:
    """Specs in the style of `case.layout`."""
    batch = dict.fromkeys(["batch/tokens", "batch/mask"], (case.rows, case.model.length))
    specs = {}
    for path, shape in (case.model.shapes() | batch).items():
        if original := _original(case, path):
            specs |= {path: specs[original]} if original in specs else {}
        elif (wanted := _wanted(dice, case, path, len(shape))) is not None:
            spec = on_mesh(wanted, case.mesh)
            specs[path] = spec if case.uneven_specs else dividing(spec, shape, case.mesh)
    return specs


def _original(case: Case, path: str) -> str | None:
    """The path of the same weight in the layer that this one's repeats, if it repeats one."""
    match path.split("/"):
        case [argument, "layers", index, name]:
            repeats = case.model.layers[int(index)].repeats
            return None if repeats is None else f"{argument}/layers/{repeats}/{name}"
    return None


def _wanted(dice: Dice, case: Case, path: str, ndim: int) -> Spec | None:
    if case.layout == "none":
        return None
    if case.layout == "arbitrary":
        return any_spec(dice, case.mesh, ndim) if dice.chance(0.8) else None
    rows = ("data", "model") if case.layout == "fsdp" else ("data",)
    if path.startswith("batch"):
        return rows, ("model",) if case.layout == "context" else ()
    if case.layout in ("data", "context"):
        return None
    letters = _letters(case, path)
    if case.layout == "fsdp":
        split, axes = 0, rows
    else:
        split, axes = next((i for i, x in enumerate(letters) if x in "ehafkv"), -1), ("model",)
    own = [axes if i == split else () for i in range(len(letters))]
    return (*[()] * (ndim - len(letters)), *own)


def _letters(case: Case, path: str) -> str:
    match path.split("/"):
        case [_, "layers", index, name]:
            return BLOCKS[case.model.layers[int(index)].block].weights[name]
    return "vd" if path == "params/embed" else "dv"
