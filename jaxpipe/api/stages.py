"""What `Step.lower` returns, and what that compiles to."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.marked import ArgumentKey, Marked
from jaxpipe.frontend.options import check_compiler_options
from jaxpipe.frontend.tracing import Call, describe_call
from jaxpipe.runtime.executable import Executable


class _Stage:
    """A step, lowered or compiled. Other attributes are those of JAX's own stage, `program`."""

    def __init__(self, executable: Executable, static: Marked, program: Any) -> None:
        self._step, self._static, self._program = executable, static, program

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_program"), name)

    @property
    def out_info(self) -> Any:
        """The types of the step's results."""
        return self._step.result_types


class Lowered(_Stage, jax.stages.Lowered):
    """A step's lowered program. In its text, the ranks' leaves of one type share an argument."""

    def compile(
        self,
        compiler_options: Mapping[str, Any] | None = None,
        *,
        device_assignment: Sequence[Any] | None = None,
    ) -> "Compiled":
        """Compiles and checks the program, with `compiler_options` on top of the step's.

        A step on an `AbstractMesh` needs a `device_assignment`, and can't be called.
        """
        check_compiler_options(compiler_options)
        options = dict(compiler_options or {})
        if self._step.compilation.target.platform.uses_nccl:
            # XLA shares the autotuning of kernels among the processes, and waits for all of them.
            self._step.check_processes_agree(options)
        program = self._step.compile(options, device_assignment)
        return Compiled(self._step, self._static, program, options)


class Compiled(_Stage, jax.stages.Compiled):
    """A step that is compiled for one type of call, with the compiler's `options`."""

    def __init__(
        self, executable: Executable, static: Marked, program: Any, options: Mapping[str, Any]
    ) -> None:
        super().__init__(executable, static, program)
        self._options, self._has_run = options, False

    @property
    def input_shardings(self) -> Any:
        """Where the step wants its arguments, as `(args, kwargs)`, with None for static ones."""
        args, kwargs = self._step.compilation.call.tree.unflatten(self._step.shardings)
        return args, dict(kwargs)

    @property
    def output_shardings(self) -> Any:
        """Where it leaves its results."""
        return jax.tree.map(lambda leaf: leaf.sharding, self._step.result_types)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step. Static arguments may be passed again, or left out as under `jax.jit`."""
        compilation = self._step.compilation
        args, kwargs = _with_static(compilation.call, args, kwargs)
        call, leaves = describe_call(compilation.call.fn, args, kwargs, self._static)
        if problem := _difference(compilation.call, call, self._step.names):
            raise JaxpipeError(
                f"{compilation.name} was compiled for {problem}. Lower it with these arguments, or "
                "call the step itself, which compiles for each type of call."
            )
        self._step.refuse_to_run(leaves)
        if not self._has_run:
            self._step.check_processes_agree(self._options)
            self._has_run = True
        return self._step.run(self._program, leaves)


def _with_static(
    call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`args` and `kwargs`, with the static arguments of `call` put back if they were left out."""
    static: Mapping[ArgumentKey, Any] = call.static_values
    positions = sorted(key for key in static if isinstance(key, int))
    positional = list(args)
    if len(args) + len(positions) == len(call.abstract[0]):
        for position in positions:
            positional.insert(position, static[position])
    keywords = {key: value for key, value in static.items() if isinstance(key, str)}
    return tuple(positional), {**keywords, **kwargs}


def _difference(compiled: Call, now: Call, names: Sequence[str]) -> str:
    """What a step was `compiled` for and doesn't get `now`, or "". Weak types don't count."""
    if compiled.tree != now.tree:
        return f"arguments of the structure {compiled.tree}, but got {now.tree}"
    if compiled.static != now.static:
        return f"the static arguments {compiled.static_values}, but got {now.static_values}"
    for name, before, after in zip(names, compiled.types, now.types, strict=True):
        if before[:2] != after[:2]:
            return f"{name} as {before[1]}{list(before[0])}, but got {after[1]}{list(after[0])}"
    return ""
