"""Compiling a step, and refusing a result that could hang on accelerators."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxpipe.compiled.communicators import check_communicators
from jaxpipe.compiled.guards import hazards
from jaxpipe.compiled.hlo import Instruction, Module
from jaxpipe.errors import JaxpipeError
from jaxpipe.target.target import Target

_REPORT = "This is a fault of jaxpipe or of XLA. Please report it, with the versions of both."


def compile_checked(
    name: str,
    compile_form: Callable[[bool], jax.stages.Compiled],
    target: Target,
    differ: Sequence[bool],
    device_ids: Sequence[int],
) -> jax.stages.Compiled:
    """The step `name`, in the first form whose compiled program is safe.

    Args:
      name: For messages.
      compile_form: Compiles the step. With True, it has no reduce-scatter under a rank's guard. A
        TPU's compiler puts a permute into one whose parts aren't whole tiles.
      target: What it is compiled for.
      differ: Whether each of the program's arguments differs between ranks.
      device_ids: Those of the mesh, flat.
    """
    if not target.platform.checks_compiled:
        return compile_form(False)
    for without_scatters in False, True:
        compiled = compile_form(without_scatters)
        module = read(name, compiled.as_text())
        found = _hazards(module, target, differ)
        if not found:
            break
    else:
        raise JaxpipeError(
            f"{name} could hang. XLA has compiled its {found[0].description} under a condition "
            "that differs between ranks, where it would wait for ranks that skip it. "
            f"{_REPORT} Other specs, or a mesh without a pipe axis, may avoid it."
        )
    if target.platform.uses_nccl:
        check_communicators(name, module, device_ids)
    return compiled


def read(name: str, text: str | None) -> Module:
    """The compiled program. What can't be understood of it can't be called safe."""
    module = Module(text or "")
    if module.unread or not module.entry:
        shown = module.unread[0].strip()[:200] if module.unread else "its text"
        raise JaxpipeError(
            f"{name} can't be checked for hangs: jaxpipe can't read {shown}\n{_REPORT}"
        )
    for each in module.instructions:
        if each.communicates and not each.collective:
            raise JaxpipeError(
                f"{name} can't be checked for hangs: it has a {each.description}, which is a "
                "collective that jaxpipe doesn't know. If a compiler option asks for it, leave "
                "that out. Otherwise please report it, with the version of JAX."
            )
    return module


def _hazards(module: Module, target: Target, differ: Sequence[bool]) -> list[Instruction]:
    if target.pipe_axis is None:
        return []
    devices = np.arange(target.mesh.size).reshape(target.mesh.axis_sizes)
    by_rank = np.moveaxis(devices, target.mesh.axis_names.index(target.pipe_axis), 0)
    return hazards(module, by_rank.reshape(target.ranks, -1), differ)
