"""From a seed to a case. Nothing here traces or runs anything."""

import math
from dataclasses import replace

from fuzz import layouts
from fuzz.blocks import BLOCKS, RAGGED
from fuzz.case import Case, Layer, Model, Plain
from fuzz.dice import Dice
from fuzz.model import AUX, LABEL_LOOKUPS, POLICIES, REDUCTIONS, WRAPPERS
from fuzz.optimizers import OPTIMIZERS
from fuzz.schedules import draw_schedule

GRADIENTS = "value_and_grad", "grad", "vjp"
HEADS = "softmax", "tied", "regression"

OPTIONS: dict[str, dict] = {
    "explicit_axes": {False: 9, True: 1},
    "specs_as_rules": {False: 1, True: 1},
    "remat": {False: 6, True: 2} | dict.fromkeys(POLICIES, 1),
    "fsdp_gather": {None: 3, "auto": 1, "step": 1, "job": 1},
    "uneven_specs": {False: 1, True: 1},
    "state_in_host": {False: 7, True: 1},
    "hardware": {None: 2, "h100": 1, "v5p": 1},
    "as_on_gpus": {False: 3, True: 2},
    "no_latency": {False: 1, True: 2},
    "slow_network": {False: 1, True: 1},
    "span": {"auto": 1, False: 1, True: 2},
    "donate": {False: 1, True: 1},
    "by_name": {False: 1, True: 1},
    "positional": {7: 6, 6: 1, 4: 1, 1: 1, 0: 1},
    "ahead_of_time": {False: 3, True: 1},
    "feed": {"host": 5, "device": 1, "place": 3, "init": 1},
    "evaluation": {None: 14, "same_step": 1, "own_step": 1},
    "weighted": {False: 2, True: 1},
    "raw_key": {False: 3, True: 1},
    "key_in_tree": {False: 3, True: 1},
    "ambient_mesh": {False: 5, True: 1},
    "debug_nans": {False: 7, True: 1},
    "dtype": {"float32": 12, "bfloat16": 1, "float16": 1},
    "level": {"O1": 1, "O2": 1},
    "scaling": {None: 8, "fixed": 1, "dynamic": 1},
    "optimizer": {name: each.odds for name, each in OPTIMIZERS.items()},
    "layout": layouts.LAYOUTS,
}
"""The fields of `Case` that are drawn each by itself, with the odds of their values."""

_READ_NO_ARRAY = ("scalar_gate",)
"""Blocks that no cut finds by their weights, since a scalar is on every rank."""

_WIDTHS = 8, 8, 8, 12, 6, 7
_HIDDEN = 16, 16, 8, 8, 12, 12, 4, 5, 1, 0


def draw(seed: int) -> Case:
    options = {name: Dice(seed, name).weighted(odds) for name, odds in OPTIONS.items()}
    mesh = layouts.draw_mesh(Dice(seed, "mesh"))
    dice = Dice(seed, "pipeline")
    microbatches = dice.pick([1, 2, 2, 3, 3, 4, 4, 5, 6, 8])
    schedule, chunks, total = draw_schedule(dice, mesh.get("pipe", 1), microbatches)
    model = _model(Dice(seed, "model"), mesh, total, options["layout"])
    model = _with_repeats(Dice(seed, "repeats"), model)
    dice = Dice(seed, "plain")
    is_plain = dice.chance(0.5)
    if is_plain and dice.chance(0.8):  # Then it must be accepted.
        model = with_rows_apart(model)

    dice = Dice(seed, "rest")
    if options["dtype"] == "float16":  # Small gradients would underflow without a scale.
        options["scaling"] = dice.pick(["fixed", "dynamic"])
    skips = options["scaling"] == "dynamic" or OPTIMIZERS[options["optimizer"]].skips
    others = tuple(axis for axis in mesh if axis != "pipe")
    case = Case(
        seed=seed,
        plain=None,
        model=model,
        mesh=mesh,
        microbatches=microbatches,
        rows=microbatches * dice.pick([1, 2, 2, 3, 4, 4, 4, 8]),
        schedule=schedule,
        chunks=chunks,
        cut=_cut(dice, model, total),
        zero_axis=dice.pick([*others, others]) if others and dice.chance(0.45) else None,
        overflow=skips and dice.chance(0.5),
        **options,
    )
    case = replace(case, specs=layouts.draw_specs(Dice(seed, "specs"), case))
    return _as_plain(Dice(seed, "plain step"), case) if is_plain else case


def _as_plain(dice: Dice, case: Case) -> Case:
    shown = [x for x in ("tokens", "mask") if case.specs.get(f"batch/{x}") == (("data",), ())]
    plain = Plain(
        gradient=dice.pick(GRADIENTS),
        summed=dice.chance(0.3) and case.dtype != "float16",  # A scaled sum would overflow.
        names_batch=dice.chance(0.5) and case.positional > 3,  # A keyword has no number.
        time_major=tuple(name for name in shown if dice.chance(0.3)),
    )
    return replace(case, plain=plain, weighted=dice.chance(0.6))


def with_rows_apart(model: Model) -> Model:
    """`model`, with each block that mixes rows run on each row alone."""
    layers = []
    for layer in model.layers:
        block = "experts" if layer.block in RAGGED else layer.block
        layers.append(replace(layer, block=block, by_row=BLOCKS[block].mixes_rows))
    return replace(model, layers=tuple(layers))


def _model(dice: Dice, mesh: dict[str, int], chunks: int, layout: str) -> Model:
    """With the embedding and the head, it has a segment for each chunk, and often more."""
    depth = max(2, chunks - 2 + dice.pick([0, 1, 1, 2, 3]))
    marks = dice.chance(0.5)
    layers: list[Layer] = []
    while (missing := depth - sum(map(_segments, layers))) > 0:
        # A stack gives a deep model its segments for the compile time of one layer.
        layer = _layer(dice, layers, stacked=dice.chance(0.45 if missing > 4 else 0.15))
        pin = layouts.any_spec(dice, mesh, 3) if dice.chance(0.15) else None
        if layout == "sequence" or (layout == "context" and not layers):
            pin = layouts.on_mesh((("data",), ("model",), ()), mesh)
        layer = replace(
            layer,
            wrapper=dice.pick(WRAPPERS) if dice.chance(0.25) else None,
            skip_from=dice.pick(range(len(layers))) if layers and dice.chance(0.25) else None,
            marked=marks,
            pin=pin,
            inner_pin=layouts.any_spec(dice, mesh, 2) if dice.chance(0.3) else None,
        )
        layers.append(layer)
    return Model(
        layers=tuple(layers),
        length=dice.pick([4, 4, 4, 8, 8, 2, 3, 6, 1]),
        # The largest makes an embedding that is split over the ranks at rest.
        vocabulary=dice.pick([16, 16, 12, 11, 768]),
        head=dice.pick(HEADS),
        head_marked=marks,
        label_lookup=dice.pick(LABEL_LOOKUPS),
        shifted=dice.chance(0.3),
        weight_penalty=dice.chance(0.15),
        aux={name: dice.pick(REDUCTIONS) for name in AUX if dice.chance(0.25)},
    )


def _with_repeats(dice: Dice, model: Model) -> Model:
    """`model`, in which one or two layers may be repeated often enough to be rolled."""
    layers, period = list(model.layers), dice.pick([1, 1, 2])
    places = []
    for start in range(len(layers) - period + 1):
        own = layers[start : start + period]
        if own[0].width == own[-1].out and not any(layer.stack for layer in own):
            places.append(start)
    if not places or not dice.chance(0.4):
        return model
    start = dice.pick(places)
    end, count = start + period, period * dice.pick([4, 5, 6] if period == 1 else [4])

    def moved(position: int) -> int:
        return position + count if position >= end else position

    copies = []
    for i in range(count):
        original = layers[start + i % period]
        owner = end + i if original.owner == start + i % period else original.owner
        copies.append(replace(original, owner=owner, repeats=original.owner))
    later = [
        replace(x, owner=moved(x.owner), skip_from=x.skip_from and moved(x.skip_from))
        for x in layers[end:]
    ]
    return replace(model, layers=(*layers[:end], *copies, *later))


def _segments(layer: Layer) -> int:
    if layer.block in _READ_NO_ARRAY and not (layer.marked or layer.stack):
        return 0
    return math.prod(layer.stack)


def _layer(dice: Dice, before: list[Layer], stacked: bool) -> Layer:
    width = before[-1].out if before else dice.pick(_WIDTHS)
    alike = [layer for layer in before if layer.width == width]
    if alike and dice.chance(0.3):
        # The same weights again, or the same code with new weights, which chunks can then share.
        earlier = dice.pick(alike)
        return earlier if dice.chance(0.4) else replace(earlier, owner=len(before))
    name = dice.pick([*BLOCKS, "mlp", "attention", "resize", "new_ids", "dropout"])
    out = dice.pick(_WIDTHS) if name == "resize" else width
    stacks = [(1,), (2,), (3,), (4,), (4,), (2, 2)]
    stack = dice.pick(stacks) if stacked and out == width else ()
    return Layer(name, width, dice.pick(_HIDDEN), out, len(before), stack, dice.chance(0.12))


def _cut(dice: Dice, model: Model, chunks: int) -> str | list[int] | dict[str, int]:
    """Any kind of cut that this model can satisfy."""
    kind = dice.weighted({"auto": 3, "counts": 3, "pattern": 1, "pins": 1})
    layers = model.layers
    if kind == "counts" and model.head_marked:
        counts = [1] * chunks
        for _ in range(2 + sum(map(_segments, layers)) - chunks):
            counts[dice.pick(range(chunks))] += 1
        return counts
    plain = all(layer.owner == i and not layer.stack for i, layer in enumerate(layers))
    plain = plain and not any(layer.block in _READ_NO_ARRAY for layer in layers)
    if kind == "pattern" and plain and len(layers) >= chunks:
        return r"layers/\d+"
    if kind == "pins" and plain:
        i = dice.pick(range(len(layers)))
        room = range(max(0, chunks - 1 - len(layers) + i), min(i + 2, chunks))
        return {f"layers/{i}/": dice.pick(room)}
    return "auto"
