"""`parallelize`, and the `Step` that it makes."""

import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxpipe.api.stages import Lowered
from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.marked import static_and_donated
from jaxpipe.frontend.meshes import ambient_choices, specs_in_types, trace_under, under_mesh
from jaxpipe.frontend.options import Cut, Gather, Options, Remat, Span
from jaxpipe.frontend.tracing import Call, describe_call, trace_step, with_arguments
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import gc_paused
from jaxpipe.passes import compile_step
from jaxpipe.report import Plan, make_plan
from jaxpipe.report.repeats import warn_of_repeats
from jaxpipe.runtime.executable import Executable
from jaxpipe.runtime.initialize import initialize, result_types
from jaxpipe.schedules import Schedule
from jaxpipe.target.hardware import Hardware

_MOST_CALLS = 128
"""A step keeps its programs for this many types of call, and drops the least recently used."""

_MOST_PLACEMENTS = 8
"""For each type of call, it keeps the programs for this many placements of the arguments."""


def parallelize(
    mesh: Mesh | AbstractMesh,
    *,
    in_specs: Any = None,
    out_specs: Any = None,
    pipe_axis: str | None = "pipe",
    microbatches: int | None = None,
    split_argnums: int | Sequence[int] | None = None,
    schedule: str | Schedule = "auto",
    chunks: int | None = None,
    cut: Cut = "auto",
    span: Span = "auto",
    remat: Remat = False,
    zero_axis: str | Sequence[str] | None = None,
    fsdp_axis: str | Sequence[str] | None = None,
    fsdp_gather: Gather = "auto",
    hardware: str | Hardware | None = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    compiler_options: Mapping[str, Any] | None = None,
) -> Callable[[Callable[..., Any]], "Step"]:
    """A decorator that turns a step written for one device into a `Step` for `mesh`.

    The decorated step returns what the undecorated step returns. The options change only its
    speed and memory.

    >>> def loss(params, x):
    ...     return jnp.mean(x @ params[0] @ params[1])
    >>> @jp.parallelize(jp.make_mesh(pipe=2, data=2), in_specs=(None, P("data")), microbatches=2)
    ... def step(params, x):
    ...     value, grads = jax.value_and_grad(loss)(params, x)
    ...     return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), value
    >>> params, value = step([jnp.eye(2), jnp.eye(2)], jnp.ones((4, 2)))
    >>> float(value)
    1.0

    Args:
      mesh: With Auto or Explicit axes. An `AbstractMesh` serves for `Step.plan`.
      in_specs: One entry for each positional argument: a prefix tree of `PartitionSpec`, a
        `rules(...)`, or None. None takes an array's own sharding if it has one on this mesh, and
        else infers it: optimizer state follows its parameter.
      out_specs: Likewise for the results.
      pipe_axis: The axis of the pipeline's ranks. With None, or a mesh that lacks it, the step
        runs without a pipeline.
      microbatches: Into how many parts the batch is cut, in a step that uses plain `jax.grad` or
        takes no gradient. The result is still the whole batch's, so a model whose rows interact is
        refused. Leave it out for a step that calls `value_and_grad` or `microbatched`.
      split_argnums: With `microbatches`, the arguments that hold the batch. None infers them.
      schedule: A name, or a `Schedule`. "auto" takes the fastest by simulation that holds no more
        activations than "eager_1f1b", or "interleaved" with several chunks.
      chunks: Model chunks on each rank. None is the schedule's own number.
      cut: "auto" cuts at `boundary` marks if there are any, and else finds cuts in the graph. With
        a regex, a segment starts at each new match on parameter paths or name scopes. Segments are
        assigned to chunks by cost, unless `cut` is a list of each chunk's number of segments, or
        `{regex: chunk}`, which pins the layers that match.
      span: Whether all ranks share the work of the model's ends: the lookups that it starts with,
        and its last layer with the loss. "auto" does that if the model of time finds it faster,
        and `cut` is "auto" too.
      remat: True or a `jax.checkpoint` policy, to recompute each layer in the backward pass.
      zero_axis: The axis, or axes, over which optimizer state and reduced gradients are split
        (ZeRO).
      fsdp_axis: The axis, or axes, over which weights are split between steps too, on a dimension
        that their specs leave free. It implies ZeRO.
      fsdp_gather: When split weights are gathered, also those that specs split. "step" gathers
        them once, in the type that the model computes in, and reduce-scatters gradients once.
        "job" does both in each job, which takes less memory. "auto" is "step" if that fits.
      hardware: A name, such as "h100" or "v5p", or a `Hardware`. The cut, the schedule and the plan
        go by its figures. None takes it from the mesh's devices. For an `AbstractMesh`, it also
        decides the platform that `Step.plan` and `Step.lower` build for.
      donate_argnums: As in `jax.jit`.
      donate_argnames: As in `jax.jit`.
      static_argnums: As in `jax.jit`.
      static_argnames: As in `jax.jit`.
      compiler_options: XLA's, as in `jax.jit`. They go on top of those that the step passes itself.

    Returns:
      A decorator, which takes the step's function and returns a `Step`.
    """
    options = Options(
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        pipe_axis=pipe_axis,
        microbatches=microbatches,
        split_argnums=split_argnums,
        schedule=schedule,
        chunks=chunks,
        cut=cut,
        span=span,
        remat=remat,
        zero_axis=zero_axis,
        fsdp_axis=fsdp_axis,
        fsdp_gather=fsdp_gather,
        hardware=hardware,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        compiler_options=compiler_options,
    )
    return lambda fn: Step(fn, options)


class _Known(NamedTuple):
    """An executable, and the arguments that it has served.

    Attributes:
      layouts: Those of the leaves when it was made.
      specs: The Explicit axes in the leaves' types, with which the step traces to its program.
    """

    executable: Executable
    layouts: Sequence[Layout | None]
    specs: Sequence[PartitionSpec]

    def takes(self, call: Call, leaves: Sequence[Any]) -> bool:
        """Whether each leaf is where the executable wants it, off the mesh, or as it was then."""
        if not self.executable.takes_memories(call):
            return False
        compilation = self.executable.compilation
        target, wanted = compilation.target, compilation.input_layouts
        shardings = self.executable.shardings if isinstance(target.mesh, Mesh) else wanted
        for i, leaf in enumerate(leaves):
            if getattr(leaf, "sharding", None) is shardings[i]:  # This is quick, and usual.
                continue
            if target.layout(leaf) not in (None, self.layouts[i], wanted[i]):
                return False
        return True

    def was_traced_with(self, specs: Sequence[PartitionSpec]) -> bool:
        """Whether the leaves' types have these `specs`, but for state that is fed back."""
        changed = {i for i, spec in enumerate(specs) if spec != self.specs[i]}
        return not changed or changed.issubset(self.executable.compilation.successors.values())


class Step:
    """A step on a mesh, as `parallelize` makes it. It compiles once for each type of call.

    It takes the arguments that `jax.jit` takes, whether they are on the host or on any devices.
    Results are ordinary arrays with their logical shapes. State stays on its rank, other results
    span the mesh, and scalars are replicated. Results that are passed to the next call neither move
    nor cause a new compilation.

    Attributes:
      __wrapped__: The undecorated function, whose name and docstring the step has too.
    """

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        if not isinstance(options, Options):
            raise JaxpipeError("Make a Step with parallelize(mesh)(fn).")
        if not callable(fn):
            raise JaxpipeError(
                f"parallelize(mesh) decorates a function, not a {type(fn).__name__}."
            )
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._static, _ = static_and_donated(fn, options)
        # The most recently used come last.
        self._known: OrderedDict[Call, deque[_Known]] = OrderedDict()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step, after compiling it and moving its arguments if that is needed.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: 2 * x)
        >>> step(np.arange(4)).tolist()
        [0, 2, 4, 6]

        Args:
          args: The function's positional arguments.
          kwargs: Its keyword arguments.

        Returns:
          What the undecorated function returns.
        """
        self._need_devices("be called")
        if jax.config.jax_disable_jit:
            raise JaxpipeError(
                "A Step is a compiled program, so it can't run under disable_jit. Call the plain "
                "function, step.__wrapped__."
            )
        executable, _, leaves = self._executable(args, kwargs)
        executable.refuse_to_run(leaves)
        return executable.run(executable.compiled, leaves)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """A decorated method gets its `self`, as under `jax.jit`."""
        return self if instance is None else types.MethodType(self, instance)

    def init(self, make: Callable[[], Sequence[Any]], *rest: Any) -> tuple[Any, ...]:
        """Builds the step's state where it will live, so that no device has to hold all of it.

        >>> step = jp.parallelize(jp.make_mesh(model=2), in_specs=(P("model"), None))(jnp.multiply)
        >>> (w,) = step.init(lambda: (jnp.ones(4),), 2.0)
        >>> w.sharding.shard_shape(w.shape)
        (2,)

        Args:
          make: Returns a tuple of the leading arguments, such as `(params, opt_state)`.
          rest: The other arguments, real or abstract.

        Returns:
          The tuple that `make()` returns, with each leaf where the step wants it.
        """
        self._need_devices("build state")
        if not callable(make):
            raise JaxpipeError(
                f"init takes a function that makes the state, not a {type(make).__name__}. For "
                "state that exists already, use step.place."
            )
        target = self._options.target
        program, made, _ = trace_under(ambient_choices(target), make, (), target.platform.name)
        if type(made) not in (tuple, list):
            raise JaxpipeError(
                f"make returned a {type(made).__name__}. It must return a tuple of the step's "
                "leading arguments, such as (params, opt_state) or (state,)."
            )
        tree: Any = jax.tree.structure(tuple(made))
        with under_mesh(None):
            leading = tree.unflatten(result_types(program))
            executable, _, _ = self._executable((*leading, *rest), {})
            return tree.unflatten(initialize(program, executable.shardings[: tree.num_leaves]))

    def place(self, *args: Any) -> tuple[Any, ...]:
        """Puts the arguments where the step wants them, shard by shard.

        An abstract leaf comes back abstract, with its sharding, ready for `restore`.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: 2 * x)
        >>> (x,) = step.place(np.arange(4))
        >>> [shard.data.tolist() for shard in x.addressable_shards]
        [[0, 1], [2, 3]]

        Args:
          args: All of the step's positional arguments, real or abstract.

        Returns:
          A tuple of the same arguments, placed. Static ones come back as they are.
        """
        self._need_devices("place arrays")
        executable, call, leaves = self._executable(args, {})
        placed, _ = call.tree.unflatten(executable.place(leaves))
        return with_arguments(placed, {}, call.static_values)[0]

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers the step without running it, as `jax.jit(fn).lower` does.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: 2 * x)
        >>> "multiply" in step.lower(jax.ShapeDtypeStruct((4,), jnp.float32)).as_text()
        True

        Args:
          args: The step's positional arguments, real or abstract.
          kwargs: Its keyword arguments, likewise.

        Returns:
          The lowered program. Its `compile(compiler_options=None)` gives a function that takes the
          step's arguments, and has `as_text`, `memory_analysis` and `cost_analysis`.
        """
        executable, _, _ = self._executable(args, kwargs)
        return Lowered(executable, self._static, executable.lowered)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The types of the step's results, without running or compiling it.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: 2 * x)
        >>> result = step.eval_shape(jax.ShapeDtypeStruct((4,), jnp.float32))
        >>> result.shape, result.sharding.shard_shape(result.shape)
        ((4,), (2,))

        Args:
          args: The step's positional arguments, real or abstract.
          kwargs: Its keyword arguments, likewise.

        Returns:
          What the step returns, with a `jax.ShapeDtypeStruct` for each array. On a mesh of real
          devices, each has the sharding that the result would have.
        """
        return self._executable(args, kwargs)[0].result_types

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Finds what the step will do, without XLA. This works on an `AbstractMesh` too.

        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"))(lambda x: x.sum())
        >>> plan = step.plan(jax.ShapeDtypeStruct((4,), jnp.float32))
        >>> [(each.kind, each.axes) for each in plan.collectives]
        [('psum', ('data',))]

        Args:
          args: The step's positional arguments, real or abstract.
          kwargs: Its keyword arguments, likewise.

        Returns:
          A `Plan`, which prints as a report.
        """
        return make_plan(self._executable(args, kwargs)[0].compilation)

    def _need_devices(self, to: str) -> None:
        if not isinstance(self._options.mesh, Mesh):
            raise JaxpipeError(f"A step on an AbstractMesh can't {to}. Use a mesh from make_mesh.")

    def _executable(self, args: Sequence[Any], kwargs: Any) -> tuple[Executable, Call, list[Any]]:
        """The executable for these arguments, made if none serves, with their types and leaves."""
        call, leaves = describe_call(self._fn, args, kwargs, self._static)
        target = self._options.target
        known = self._known.get(call, deque(maxlen=_MOST_PLACEMENTS))
        specs = specs_in_types(leaves, target)
        fitting = [each for each in known if each.takes(call, leaves)]
        found = next((each for each in fitting if each.was_traced_with(specs)), None)
        if found is None:
            if found := self._with_equal_trace(fitting, call, specs):
                found = found._replace(specs=specs)
            else:
                executable = Executable(compile_step(self._fn, call, leaves, self._options))
                warn_of_repeats(executable.compilation)
                found = _Known(executable, list(map(target.layout, leaves)), specs)
            known.append(found)
            self._known[call] = known
        self._known.move_to_end(call)
        if len(self._known) > _MOST_CALLS:
            self._known.popitem(last=False)
        return found.executable, call, leaves

    def _with_equal_trace(
        self, fitting: Sequence[_Known], call: Call, specs: Sequence[PartitionSpec]
    ) -> _Known | None:
        """Which of `fitting` has the program that the step traces to, with `specs` in its types.

        On an Explicit mesh, a batch has another type once it is placed. A step could read that, so
        it is traced again. Most don't, and need not be planned and compiled again.
        """
        if not fitting:
            return None
        with self._options.target.platform.entered(), gc_paused():
            traced = trace_step(self._fn, call, self._options, specs)
            for each in fitting:
                if traced.computes_as(each.executable.compilation.traced):
                    return each
        return None
