"""Refusing, on every process, a step that the processes don't agree on.

Devices that run different programs wait for each other for good, or exchange the wrong data.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpipe.errors import JaxpipeError
from jaxpipe.runtime import fingerprints, hosts, shards, transfer

_RESULTS: WeakValueDictionary[int, jax.Array] = WeakValueDictionary()
"""The live results of steps, by their `id`."""


def check_program(name: str, lowered: jax.stages.Lowered, mesh: Mesh, beside: Any) -> None:
    """Refuses a step whose program or mesh differs between processes.

    `beside` is what the program doesn't show: the leaves in its arguments and results, and the
    compiler's options.
    """
    text = repr((lowered.as_text(), mesh.device_ids.tolist(), beside))
    if difference := hosts.first_difference([text.encode()]):
        raise JaxpipeError(
            f"Processes 0 and {difference[1]} have different programs for {name}. Each must run "
            "the same code and versions, with the same options, argument types, and XLA and NCCL "
            "variables. Look for a use of jax.process_index(), a time or an unseeded random "
            "number, and for a loop over a set. "
            "To see the difference, write step.lower(*args).as_text() to a file on each."
        )


def note_results(results: Sequence[jax.Array]) -> None:
    """Exempts what a step has returned from the check of replicas.

    A GPU's scatters round differently from run to run, so replicas of a weight may drift apart by
    a last digit. That is no reason to refuse to evaluate the model.
    """
    _RESULTS.update((id(leaf), leaf) for leaf in results)


def check_arguments(named: Sequence[tuple[str, Any]]) -> None:
    """Refuses an argument of which the processes have copies that differ."""
    _check_host_values(named)
    _check_replicas(named)


def _check_replicas(named: Sequence[tuple[str, Any]]) -> None:
    """JAX trusts that the replicas of a shard are equal, and computes with whichever is nearest."""
    replicated = [
        (name, leaf)
        for name, leaf in named
        if transfer.is_placed(leaf)
        and id(leaf) not in _RESULTS
        and len(hosts.holders(leaf.sharding)) > 1
        and fingerprints.replicas(leaf) > 1
    ]
    found = fingerprints.of([leaf for _, leaf in replicated])
    for (name, leaf), fingerprint in zip(replicated, found, strict=True):
        if fingerprint and not fingerprint.replicas_agree:
            raise JaxpipeError(
                f"{name} differs between devices that should hold the same part of it. Its "
                f"sharding is {leaf.sharding}, so processes whose devices differ only along an "
                "axis that the spec leaves out must supply the same values. Load each part by its "
                "index with jax.make_array_from_callback, or split the rows over all the axes."
            )


def _check_host_values(named: Sequence[tuple[str, Any]]) -> None:
    """Refuses a host value that differs between processes.

    Such a value stands for the global array, so it must not be just this host's rows.
    """

    def content(leaf: Any) -> bytes:
        return b"" if transfer.is_placed(leaf) else np.asarray(shards.raw(leaf)).tobytes()

    contents = (content(leaf) for _, leaf in named)
    if named and (difference := hosts.first_difference(contents)):
        raise JaxpipeError(
            f"{named[difference[0]][0]} differs between processes 0 and {difference[1]}. Pass the "
            "same value on every host, or join each host's rows into a global array with "
            "jax.make_array_from_process_local_data."
        )
