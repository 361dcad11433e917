"""How users ask for layouts: PartitionSpecs by tree, by pattern, or in Flax's metadata."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.layout import Axes, Dims, Layout, Sizes, entry_axes, spec_axes, ways
from jaxpipe.ir.ops import Constraint
from jaxpipe.target.target import Target
from jaxpipe.trees import Structure, named_leaves, slashed


@dataclass(frozen=True)
class Rules:
    """Specs by pattern. See `rules`."""

    entries: tuple[tuple[re.Pattern[str], PartitionSpec], ...]


def rules(specs: Mapping[str, PartitionSpec]) -> Rules:
    """Specs by `re.search` on each leaf's path, written like `layers/3/up/kernel`.

    The first match wins. A leaf with no match, or with fewer dimensions than its spec, such as
    Adafactor's state, is inferred.

    >>> specs = jp.rules({"kernel$": P(None, "model")})
    >>> step = jp.parallelize(jp.make_mesh(model=2), in_specs=specs)(lambda params: params)
    >>> (params,) = step.place({"up": {"kernel": np.ones((4, 4))}})
    >>> params["up"]["kernel"].sharding.shard_shape((4, 4))
    (4, 2)

    Args:
      specs: Maps each regex to the spec of the leaves that it matches.

    Returns:
      An object to put in `in_specs` or `out_specs`, in the place of a tree of specs.
    """
    if not isinstance(specs, Mapping):
        raise JaxpipeError(
            f"rules takes a dict from patterns to specs, not a {type(specs).__name__}. For a list "
            "of pairs, write rules(dict(pairs))."
        )
    entries = []
    for pattern, spec in specs.items():
        if not isinstance(spec, PartitionSpec):
            raise JaxpipeError(f"rules maps {pattern!r} to {spec!r}. Give it a PartitionSpec.")
        try:
            entries.append((re.compile(pattern), spec))
        except (re.error, TypeError) as error:
            raise JaxpipeError(f"The pattern {pattern!r} in rules is no regex: {error}.") from None
    return Rules(tuple(entries))


def axes_named(specs: Any) -> Axes:
    """The axes in a tree of specs, named shardings and `Rules`, in the order they first appear."""
    found: list[str] = []
    for given in jax.tree.leaves(specs):
        given = given.spec if isinstance(given, jax.NamedSharding) else given
        if isinstance(given, Rules):
            found += axes_named([spec for _, spec in given.entries])
        elif isinstance(given, PartitionSpec):
            for entry in compat.spec_entries(given):
                found += entry_axes(entry)
    return tuple(dict.fromkeys(found))


def resolve(
    specs: Any, tree: Any, name: str, target: Target, matched: set[re.Pattern[str]]
) -> list[Layout | None]:
    """The layout that `specs`, a prefix of `tree`, asks for each leaf. Its axes may not divide.

    Args:
      specs: Its leaves are specs, named shardings, `Rules` or None.
      tree: Its leaves have shapes.
      name: What the user calls `tree`.
      target: Has the mesh.
      matched: Collects the patterns that matched some leaf.
    """
    layouts = []
    named = named_leaves(name, tree)
    for spec, (what, leaf) in zip(leaf_specs(specs, tree, name, matched), named, strict=True):
        layouts.append(None if spec is None else _layout(spec, leaf.shape, target, what))
    return layouts


def leaf_specs(
    specs: Any, tree: Any, name: str, matched: set[re.Pattern[str]]
) -> list[PartitionSpec | None]:
    """The spec of each leaf, as the user wrote it. The arguments are those of `resolve`."""
    structure: Structure
    paths, structure = jax.tree_util.tree_flatten_with_path(specs, lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise JaxpipeError(f"The specs for {name} are not a prefix of it: {error}") from None

    found: list[PartitionSpec | None] = []
    for (prefix, given), subtree in zip(paths, subtrees, strict=True):
        given = given.spec if isinstance(given, jax.NamedSharding) else given
        here = name + jax.tree_util.keystr(prefix)
        if not isinstance(given, PartitionSpec | Rules | None):
            raise JaxpipeError(f"The spec for {here} is {given!r}. Use a PartitionSpec or None.")
        leaves = jax.tree_util.tree_leaves_with_path(subtree)
        for path, leaf in leaves:
            spec: Any = given
            if isinstance(given, Rules):
                spec = _first_match(given, slashed((*prefix, *path)), matched)
            if spec is not None and (spec.unreduced or spec.reduced):
                what = here + jax.tree_util.keystr(path)
                raise JaxpipeError(
                    f"The spec {spec} of {what} has reduced or unreduced axes. A step's arguments "
                    "and results are whole values, so leave those out."
                )
            # One spec for many leaves skips those that it is too long for, such as a step count.
            for_one = isinstance(given, PartitionSpec) and len(leaves) == 1
            fits = spec is not None and (for_one or len(spec) <= len(leaf.shape))
            found.append(spec if fits else None)
    return found


def _first_match(given: Rules, path: str, matched: set[re.Pattern[str]]) -> Any:
    # With a leading slash, "/up$" finds a leaf at the top of the tree too.
    hits = [(p, spec) for p, spec in given.entries if p.search(path) or p.search("/" + path)]
    matched.update(pattern for pattern, _ in hits)
    return hits[0][1] if hits else None


def _layout(spec: PartitionSpec, shape: tuple[int, ...], target: Target, what: str) -> Layout:
    """The pad pass deals with axes that don't divide, other than the ranks'."""
    dims = spec_axes(spec, len(shape), target.sizes, what)
    for dim, (length, axes) in enumerate(zip(shape, dims, strict=True)):
        if length % (parts := ways(axes, target.sizes)) and target.pipe_axis in axes:
            raise JaxpipeError(
                f"Dimension {dim} of {what} has length {length}, which the {parts} devices of "
                f"{' × '.join(map(repr, axes))} don't divide. Pad it to "
                f"{length + parts - length % parts}, or leave {target.pipe_axis!r} out of its spec."
            )
    return Layout(dims)


def annotated(tree: Any, target: Target) -> list[Layout | None]:
    """The layouts that boxes in `tree` declare, as Flax's partitioning metadata does.

    Names that aren't axes of this mesh are left out, and so are axes that aren't `worth_padding`.
    """
    layouts: list[Layout | None] = []
    sizes = target.sizes
    for node in jax.tree.leaves(tree, lambda node: _declared(node) is not None):
        names, leaves = _declared(node), jax.tree.leaves(node)
        if names is None or len(leaves) != 1 or len(names) != len(leaves[0].shape):
            layouts += [None] * len(leaves)
            continue
        dims = []
        for entry in names:
            dims.append(tuple(axis for axis in entry_axes(entry) if sizes.get(axis, 1) > 1))
        layout = Layout(worth_padding(dims, leaves[0].shape, target))
        usable = layout.sharded and len(set(layout.sharded)) == len(layout.sharded)
        layouts.append(layout if usable else None)
    return layouts


def worth_padding(dims: Sequence[Axes], shape: tuple[int, ...], target: Target) -> Dims:
    """`dims`, less the axes that it would be pointless to pad for.

    A length of 10 on 4 devices is padded to 12. A length of 3 isn't, since a device would have only
    padding. Nor is any dimension that the pipe axis splits.
    """

    def is_kept(axes: Axes, length: int) -> bool:
        parts = ways(axes, target.sizes)
        return length % parts == 0 or (length > parts and target.pipe_axis not in axes)

    return tuple(x if is_kept(x, n) else () for x, n in zip(dims, shape, strict=True))


def _declared(node: Any) -> Any:
    """The axis names that a Flax box, linen's or NNX's, has for its array. Else None."""
    if hasattr(type(node), "get_metadata"):  # An NNX variable.
        metadata = node.get_metadata()
        names = metadata.get("out_sharding") or metadata.get("sharding_names")
        if not isinstance(names, tuple | PartitionSpec):
            return None
        # Flax turns logical names into mesh axes, by the variable's rules and the ambient ones.
        specs = jax.tree.leaves(sys.modules["flax.nnx"].get_partition_spec(node))
        return specs[0] if len(specs) == 1 else None
    return getattr(node, "names", None) if hasattr(type(node), "unbox") else None


def stated_dims(op: Constraint, sizes: Sizes) -> Dims:
    """The axes that a constraint names for each dimension, whether or not they divide it."""
    try:
        return spec_axes(op.spec, op.outputs[0].ndim, sizes, "a value")
    except JaxpipeError as error:
        raise JaxpipeError(str(error), where=op.tag.where) from None


def constrained_dims(
    op: Constraint, sizes: Sizes, excluded: str | None
) -> tuple[Dims, Collection[int]]:
    """The axes that a constraint puts on each dimension, and the dimensions that it decides.

    The axis `excluded` is left out, and so are axes that don't divide their dimension.
    """
    shape = op.outputs[0].shape
    each = zip(Layout(stated_dims(op, sizes)).without(excluded).dims, shape, strict=True)
    dims = tuple(() if length % ways(axes, sizes) else axes for axes, length in each)
    free = {dim for dim, entry in enumerate(op.spec) if entry is PartitionSpec.UNCONSTRAINED}
    return dims, set(range(len(shape))) - free
