"""Rolls a traced step's layers, as far as the user's options leave them alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxpipe.frontend.meshes import under_mesh
from jaxpipe.frontend.options import Options, compile_pattern
from jaxpipe.frontend.requests import stated_specs
from jaxpipe.frontend.tracing import Call, Traced
from jaxpipe.ir.layout import Layout
from jaxpipe.rolling import roll


def with_layers_rolled(
    traced: Traced, call: Call, layouts: Sequence[Layout | None], options: Options
) -> Traced:
    """Layers are alike only if their weights' specs are, and the `layouts` that are asked for.

    The rank that a weight lives on now doesn't count, so that the second call rolls as the first.
    """
    if _cuts_by_scope(traced, options):
        return traced
    program, kinds = traced.as_written, {}
    each = zip(program.inputs, stated_specs(call, options), layouts, strict=True)
    for position, (value, spec, layout) in enumerate(each):
        dims = layout.without(options.target.pipe_axis).dims if layout else ()
        kinds[value] = spec, any(dims) and dims, position in traced.host_inputs
    with under_mesh(traced.mesh):
        return replace(traced, program=roll(program, kinds, options.target.platform.name))


def _cuts_by_scope(traced: Traced, options: Options) -> bool:
    """Whether the user's `cut` names a scope. Rolled layers would all have the same one."""
    cut = options.cut
    if isinstance(cut, Mapping):
        patterns = list(map(compile_pattern, cut))
    elif isinstance(cut, str | re.Pattern) and cut != "auto":
        patterns = [compile_pattern(cut)]
    else:
        return False
    scopes = {op.tag.scope for op in traced.as_written.walk()}
    return any(pattern.search(scope) for pattern in patterns for scope in scopes)
