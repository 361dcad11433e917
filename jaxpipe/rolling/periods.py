"""Finds a model's layers, as stretches of ops that repeat with a period.

With a letter for each kind of op, a step with five layers could read

    embed   N A N M  N A N M  N A N M  N A N M  N A N M  N head   ...   m n a n  m n a n  ...
            |------------------- period 4 ----------------|             |--- backward ---

The shortest period is tried first. One layer of it is longer where layers alternate, as dense and
expert ones may. A period doesn't tell where a layer starts: here the final norm makes `A N M N`
repeat five times too. The layers start where the least data passes from one to the next.

Stretches that read the same weights, or each other's results, are passes over one model. Their
layers must match one to one. If one pass differs in its first layer, as a backward pass does when
the model's input needs no gradient, then all of them leave that layer as it is.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import descendants
from jaxpipe.ir.scopes import direction
from jaxpipe.rolling.columns import Repeated, as_one_body
from jaxpipe.rolling.likeness import Likeness

FEWEST_LAYERS = 4
"""Fewer are left as they are, since rolling them would save little."""

_MOST_ALIKE = 64
"""A period may have up to this many expensive ops that are alike."""

_MOST_TRIES = 8
"""Up to this many places are tried for a layer's start, the narrowest first."""


class _Stretch(NamedTuple):
    """From `start` until `stop`, each op is like the one that comes `period` ops later."""

    start: int
    stop: int
    period: int


class _Pass(NamedTuple):
    """One pass over a model. `starts` has the position of each layer's first op, by its number."""

    starts: dict[int, int]
    period: int
    reverse: bool


def find_layers(program: Program, likeness: Likeness) -> list[Repeated]:
    """The passes over layers in `program`, each with its body."""
    finder = _Finder(program, likeness)
    stretches = sorted(finder.stretches())
    found: list[Repeated] = []
    taken: set[Op] = set()
    for number, first in enumerate(stretches):
        for start in finder.layer_starts(first, taken):
            bodies = finder.bodies(finder.passes(first, start, stretches[number + 1 :]))
            ops = {op for each in bodies for column in each.columns for op in column}
            if bodies and taken.isdisjoint(ops):
                found += bodies
                taken |= ops
                break
    return found


class _Finder:
    """Positions count the ops of a program without its constants."""

    def __init__(self, program: Program, likeness: Likeness) -> None:
        self._program, self._likeness = program, likeness
        self._ops = list(likeness.numbers)
        self._expensive = [i for i, op in enumerate(self._ops) if op.is_expensive]
        self._input_positions = {value: i for i, value in enumerate(program.inputs)}

    def stretches(self) -> Iterator[_Stretch]:
        """The stretches that are chains of layers. No two share an op."""
        numbers = np.array(list(self._likeness.numbers.values()))
        is_free = np.ones(len(numbers), bool)
        for period in self._periods():
            repeats = (numbers[period:] == numbers[:-period]) & is_free[period:] & is_free[:-period]
            bounds = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
            is_long = bounds[:, 1] - bounds[:, 0] >= (FEWEST_LAYERS - 1) * period
            for start, stop in bounds[is_long].tolist():
                while not is_free[start]:  # The stretch before may reach into this one.
                    start += 1
                stretch = _Stretch(start, stop + period, period)
                if self._is_chain(stretch):
                    is_free[stretch.start : stretch.stop] = False
                    yield stretch

    def _periods(self) -> list[int]:
        """The distances that occur often enough between like expensive ops, the shortest first."""
        positions = defaultdict(list)
        for position in self._expensive:
            positions[self._likeness.numbers[self._ops[position]]].append(position)
        distances: Counter[int] = Counter()
        for alike in positions.values():
            for apart in range(1, min(_MOST_ALIKE, len(alike) // FEWEST_LAYERS) + 1):
                distances.update(np.subtract(alike[apart:], alike[:-apart]).tolist())
        return sorted(each for each, count in distances.items() if count >= FEWEST_LAYERS - 1)

    def _is_chain(self, stretch: _Stretch) -> bool:
        """Whether each period has weights of its own, and multiplies what the last one made.

        That isn't so for the products that give queries, keys and values, or an optimizer's.
        """
        start, stop, period = stretch
        middle = (start + stop) // 2
        starts = range(middle - 3 * period // 2, middle + period, period)[:3]
        ops = self._ops[starts[0] : starts[0] + period]
        if len({direction(op.tag.scope) for op in ops if op.is_expensive}) != 1:
            return False
        if (sample := self._body(starts, period, reverse=False)) is None:
            return False
        carried = list(sample.carries.values())
        for _ in range(2):  # A period that starts amid one leaf's update passes a value on once.
            reached = descendants(sample.body.ops, carried)
            fed = [x for x in sample.body.ops if x.is_expensive and reached.intersection(x.inputs)]
            made = descendants(sample.body.ops, (value for op in fed for value in op.outputs))
            carried = [v for (_, end), v in sample.carries.items() if sample.made[end] in made]
        return bool(carried) and any(value.ndim for value in sample.stacked.values())

    def layer_starts(self, stretch: _Stretch, taken: Collection[Op]) -> list[int]:
        """Where a layer could start, if `stretch` is a model's first pass. The best comes first.

        That is where the cut pass would cut: at the last narrow place before a product. A
        transformer is as narrow after attention as after the MLP. There the layer is taken whose
        weights stand closest together among the inputs.
        """
        start, stop, period = stretch
        if any(op in taken or _is_backward(op) for op in self._ops[start:stop]):
            return []
        widths = self._widths(stretch)

        def narrowness(place: int) -> tuple[int, int]:
            """A checkpoint must stay whole, and a `checkpoint_name` with its readers."""
            before, after = self._ops[place - 1], self._ops[place]
            ties = len(set(before.tag.checkpoints).intersection(after.tag.checkpoints))
            return ties, widths[place % period] + (before.name == "name")

        def badness(place: int) -> tuple[int, ...]:
            next_product = self._expensive[bisect.bisect_left(self._expensive, place)]
            spread, layers = self._spread(place, period), len(_starts(stretch, place))
            return *narrowness(place), spread, -layers, next_product - place

        places = range(start + period, start + 2 * period)
        narrow = sorted(places, key=narrowness)[: 4 * _MOST_TRIES]
        return sorted(narrow, key=badness)[:_MOST_TRIES]

    def passes(self, first: _Stretch, place: int, later: Sequence[_Stretch]) -> list[_Pass]:
        """The `first` pass, of which a layer starts at `place`, and the `later` ones that match."""
        found = [_Pass(dict(enumerate(_starts(first, place))), first.period, False)]
        layer_of: dict[Value, int] = {}
        noted = 0
        for stretch in later:
            for each in found[noted:]:
                layer_of = self._layers_of_values(each) | layer_of
            noted = len(found)
            if match := self._later_pass(stretch, layer_of):
                found.append(match)
        return found

    def _later_pass(self, stretch: _Stretch, layer_of: Mapping[Value, int]) -> _Pass | None:
        """The pass in which each layer reads only that same layer's weights and residuals."""
        read = defaultdict(list)  # The positions of the ops that read from each layer.
        for position in range(stretch.start, stretch.stop):
            for value in map(self._likeness.source, self._ops[position].inputs):
                if value in layer_of:
                    read[layer_of[value]].append(position)
        if len(read) < FEWEST_LAYERS:
            return None
        layer = sorted(read)[len(read) // 2]
        first, last = read[layer][0], read[layer][-1]
        # Layers that alternate may have the same backward ops, which then have a shorter period.
        stride = first - read.get(layer - 1, [first])[0]
        period, reverse = abs(stride), stride < 0
        if not period or period % stretch.period:
            return None
        stretch = stretch._replace(period=period)
        widths = self._widths(stretch)

        def badness(place: int) -> tuple[int, int]:
            return widths[place % period], -len(_starts(stretch, place))

        if (place := min(range(first, last - period, -1), key=badness, default=None)) is None:
            return None
        starts = {}
        for start in _starts(stretch, place):
            later = (start - place) // period
            starts[layer - later if reverse else layer + later] = start
        return _Pass(starts, period, reverse)

    def _widths(self, stretch: _Stretch) -> list[int]:
        """The bytes that pass each place in a period, by its position modulo the period.

        What only another pass reads, as a residual, doesn't count.
        """
        start, stop, period = stretch
        first = (start + stop) // 2 - period
        nearby = self._ops[first : first + 2 * period]
        positions = {op: i for i, op in enumerate(nearby, first)}
        widths = np.zeros(period, np.int64)
        for op in nearby[:period]:
            for value in op.outputs:
                last = max(positions.get(x, 0) for x in (op, *self._program.consumers[value]))
                passed = np.arange(positions[op] + 1, last + 1) % period
                np.add.at(widths, passed, value.nbytes)
        return widths.tolist()

    def _spread(self, start: int, period: int) -> int:
        """How far apart the inputs stand that only the layer at `start` reads."""

        def inputs_read(at: int) -> set[int]:
            ops = self._ops[at : at + period]
            sources = {self._likeness.source(value) for op in ops for value in op.inputs}
            return {self._input_positions[v] for v in sources if v in self._input_positions}

        own = inputs_read(start) - inputs_read(start + period)
        return max(own) - min(own) if own else 0

    def _layers_of_values(self, found: _Pass) -> dict[Value, int]:
        """The layer of each value that only one layer makes or reads."""
        layers: dict[Value, int] = {}
        shared = set()
        for layer, start in found.starts.items():
            for op in self._ops[start : start + found.period]:
                for value in map(self._likeness.source, (*op.inputs, *op.outputs)):
                    if layers.setdefault(value, layer) != layer:
                        shared.add(value)
        return {value: layer for value, layer in layers.items() if value not in shared}

    def bodies(self, passes: Sequence[_Pass]) -> list[Repeated]:
        """A body for each of `passes`, over the layers that all have. Or else none at all."""
        layers = sorted(set.intersection(*(set(each.starts) for each in passes)))
        for tried in layers, layers[1:], layers[:-1], layers[1:-1]:
            if len(tried) < FEWEST_LAYERS:
                continue
            found = []
            for starts, period, reverse in passes:
                if body := self._body([starts[layer] for layer in tried], period, reverse):
                    found.append(body)
            if len(found) == len(passes):
                return [] if self._lacks_backward_pass(found) else found
        return []

    def _body(self, starts: Sequence[int], period: int, reverse: bool) -> Repeated | None:
        rows = [self._ops[start : start + period] for start in starts]
        return as_one_body(list(zip(*rows, strict=True)), self._likeness, reverse)

    def _lacks_backward_pass(self, passes: Sequence[Repeated]) -> bool:
        """Whether a backward op that isn't rolled reads a residual from amid the forward pass."""
        rolled = {op for each in passes for ops in each.columns for op in ops}
        for each in passes:
            if direction(each.columns[0][0].tag.scope) == "backward":
                continue
            for column in each.made:
                for reader in self._program.consumers[column[len(column) // 2]]:
                    if reader not in rolled and _is_backward(reader):
                        return True
        return False


def _is_backward(op: Op) -> bool:
    return direction(op.tag.scope) == "backward"


def _starts(stretch: _Stretch, place: int) -> range:
    """Where the whole periods in `stretch` start, if one of them starts at `place`."""
    first = stretch.start + (place - stretch.start) % stretch.period
    return range(first, stretch.stop - stretch.period + 1, stretch.period)
