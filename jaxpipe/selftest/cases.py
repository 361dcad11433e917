"""The forms of step that the self-test runs, and the mesh that each gets on a number of devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax

from jaxpipe.target.hardware import Hardware

LONGEST_AXIS = 8
"""The most devices on any axis but "data". It keeps the model small on a large cluster."""


@dataclass(frozen=True)
class Case:
    """Two training steps in one form, and what is then done with their state.

    Attributes:
      name: What the table calls it.
      axes: The mesh's axes, in the order in which they get devices. See `sizes`.
      needs: The axes that must have several devices. Without those the case is skipped.
      model: Fields of the `Model`.
      options: Arguments of `parallelize`.
      plain: Whether the step calls `jax.value_and_grad`, and not jaxpipe's.
      bfloat16: Whether the loss is under `autocast`.
      host_state: Whether the optimizer's state waits in host memory.
      pipe_last: Whether that axis is the mesh's last, so that the devices' ids are out of order.
      then: What follows the training steps.
    """

    name: str
    axes: tuple[str, ...] = ("pipe", "pipe")
    needs: tuple[str, ...] = ()
    model: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    plain: bool = True
    bfloat16: bool = False
    host_state: bool = False
    pipe_last: bool = False
    then: Literal["nothing", "evaluate", "move", "checkpoint"] = "nothing"

    def sizes(self, devices: int) -> dict[str, int]:
        """A mesh of all the `devices`.

        Each entry of `axes` takes the smallest factor of what is left, and "data" takes the rest.
        So ("seq", "pipe", "seq") makes seq=2 of 2 devices, seq=2 and pipe=3 of 6, and seq=4, pipe=2
        and data=8 of 64.
        """
        sizes = dict.fromkeys(("pipe", "data", *self.axes), 1)
        for axis in self.axes:
            allowed = range(2, LONGEST_AXIS // sizes[axis] + 1)
            factor = next((n for n in allowed if devices % n == 0), 1)
            sizes[axis] *= factor
            devices //= factor
        sizes["data"] *= devices
        if self.pipe_last:
            sizes["pipe"] = sizes.pop("pipe")
        return sizes


_PIPE, _DATA = ("pipe",), ("data",)
_DATA_FIRST = "data", "pipe", "data", "pipe"
_MODEL_FIRST = "model", "pipe", "data", "pipe"
_PIPE_FIRST = "pipe", "model", "data", "pipe"
_SEQ_FIRST = "seq", "pipe", "seq"

_LISTED, _ATTENTION = {"scanned": False}, {"mixer": "attention"}
_INTERLEAVED = {"schedule": "interleaved", "span": True}
_OFFLOAD = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")

_NO_LATENCY = dict.fromkeys(("kernel_latency", "link_latency", "network_latency", "hop_latency"), 0)
_SLOW_LINKS = Hardware.named(
    "h100", flops=1e12, tile=1, wave=1, link_bandwidth=2e9, network_bandwidth=2e9, **_NO_LATENCY
)
"""Planned for this, a tiny model gets the forms that pay only for a large one on real GPUs."""


def _schedule(name: str, remark: str, plain: bool) -> Case:
    return Case(f"{name}, {remark}", needs=_PIPE, options={"schedule": name}, plain=plain)


# The simplest come first, so that a table which a hang cuts short still says much.
CASES = (
    Case("plain step, listed layers", model=_LISTED, options={"span": False}),
    Case("plain step, scanned layers"),
    Case("value_and_grad, listed layers", model=_LISTED, plain=False),
    Case("value_and_grad, scanned layers", options={"span": False}, plain=False),
    _schedule("gpipe", "whole backward", plain=True),
    _schedule("interleaved", "whole backward", plain=False),
    _schedule("zb_h1", "split backward", plain=True),
    _schedule("zb_eager", "split backward", plain=True),
    _schedule("zb_v", "split backward", plain=False),
    Case("spanning embedding and head", needs=_PIPE, options={"span": True}),
    Case("remat", options={"remat": True}),
    Case("data split", _DATA_FIRST, _DATA),
    Case("ZeRO", _DATA_FIRST, _DATA, options={"zero_axis": "data"}),
    Case("FSDP, gathered once", _DATA_FIRST, _DATA, options={"fsdp_axis": "data"}),
    Case(
        "FSDP, gathered in each job",
        _DATA_FIRST,
        _DATA,
        options={"fsdp_axis": "data", "fsdp_gather": "job"},
    ),
    Case(
        "FSDP beside the jobs",
        _DATA_FIRST,
        ("pipe", "data"),
        {"width": 1024},
        {"fsdp_axis": "data", "fsdp_gather": "step", "hardware": _SLOW_LINKS} | _INTERLEAVED,
    ),
    Case("tensor split", _MODEL_FIRST, ("model",), _ATTENTION),
    Case("tensor split in halves", _MODEL_FIRST, ("model",), _ATTENTION, {"hardware": _SLOW_LINKS}),
    Case("sequence split", _SEQ_FIRST, ("seq",), _ATTENTION),
    Case(
        "halos under a guard",
        _SEQ_FIRST,
        ("seq", "pipe"),
        {"mixer": "window"},
        {"zero_axis": "seq"},
    ),
    Case("evaluation after training", _PIPE_FIRST, model=_ATTENTION, then="evaluate"),
    Case("bfloat16", _PIPE_FIRST, model=_ATTENTION, bfloat16=True),
    Case("cuDNN attention", _PIPE_FIRST, model={"mixer": "cudnn"}, bfloat16=True),
    Case("ragged products", ("expert", "pipe"), model={"experts": "ragged"}, plain=False),
    Case("activations in host memory", options={"remat": _OFFLOAD}),
    Case("state in host memory", host_state=True),
    Case("moving state", needs=_PIPE, then="move"),
    Case("checkpoint", then="checkpoint"),
    Case("pipe axis last", _DATA_FIRST, ("pipe", "data"), pipe_last=True),
)
