"""Running on CPUs the form of program that a step has on another platform."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from jaxpipe.backend import pieces, sharing
from jaxpipe.target.platform import Platform


@contextmanager
def programs_as_on(name: str, running_on: str = "cpu") -> Iterator[None]:
    """Gives steps the guards, buffers, hand-offs and layers that they have on a "gpu" or "tpu".

    Small models get the forms that would pay only for large ones.
    """
    platform = replace(Platform.named(name), name=running_on)
    most_copied = 0 if platform.overlaps_transfers else sharing.MOST_COPIED
    with (
        mock.patch.object(sharing, "MOST_COPIED", most_copied),
        mock.patch.object(Platform, "named", lambda _: platform),
        mock.patch.object(pieces, "LEAST_GAIN", 0.0),
    ):
        yield
