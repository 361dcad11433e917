"""Cuts a split batch into micro-batches that are each split, and joins their results again.

With n devices and m micro-batches, the batch is n × m *units*: a device's rows of one micro-batch.
Unit k starts on device k // m, and is needed on device k % n. If n divides m, that is a plain
all-to-all. Otherwise no reshard of the [m, rows] array could do it without gathering.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.ir.layout import Axes
from jaxpipe.ir.ops import Collective
from jaxpipe.sharding.permutes import on_key_data


@dataclass(frozen=True, eq=False, kw_only=True)
class ExchangeRows(Collective):
    """A reshape between [m × rows, ...] and [m, rows, ...], with the rows split on both sides.

    It can use `ppermute`, so it must not be under a rank's guard.

    Attributes:
      axes: Those that split the rows, in the mesh's order.
      order: The same, the most significant first.
    """

    name: str = "all_to_all"
    order: Axes

    def run(self, *args: Any) -> Sequence[Any]:
        return [on_key_data(self._exchange, *args)]

    def _exchange(self, x: Any) -> Any:
        [given], [result], n = self.inputs, self.outputs, lax.axis_size(self.axes)
        cuts = result.ndim > given.ndim
        stacked, key_shape = result if cuts else given, x.shape[given.ndim :]
        m = stacked.shape[0]
        unit, numbers = np.arange(n * m), self._numbers()
        ends = (numbers[unit // m], unit % m), (numbers[unit % n], unit // n)
        (source, old), (target, new) = ends if cuts else ends[::-1]

        # Each unit's place in what its source sends, and in what its target gets.
        if m > n:  # One all-to-all, padded to the most units that any two devices exchange.
            most, among_pair = -(-m // n), unit % m // n
            places, sent, got = n * most, target * most + among_pair, source * most + among_pair
        else:  # m permutes. Devices whose units go to the same targets start with different ones.
            places, sent = m, (unit - unit // m // (n // math.gcd(m, n))) % m
            got = sent
        outgoing, incoming = np.zeros((n, places), "int32"), np.zeros((n, m), "int32")
        outgoing[source, sent], incoming[target, new] = old, got

        own = lax.axis_index(self.axes)
        units = x.reshape(*stacked.shape, *key_shape)[jnp.asarray(outgoing)[own]]
        if m > n:
            units = lax.all_to_all(units, self.axes, 0, 0, tiled=True)
        else:
            pairs = np.stack([source, target], 1)
            turns = (list(map(tuple, pairs[sent == turn].tolist())) for turn in range(m))
            units = jnp.stack([lax.ppermute(units[i], self.axes, x) for i, x in enumerate(turns)])
        return units[jnp.asarray(incoming)[own]].reshape(*result.shape, *key_shape)

    def _numbers(self) -> np.ndarray:
        """For each shard of the rows, its device's index along `axes`."""
        shape = [lax.axis_size(axis) for axis in self.axes]
        numbers = np.arange(math.prod(shape)).reshape(shape)
        return numbers.transpose([self.axes.index(axis) for axis in self.order]).ravel()
