"""Users' names and the plan's numbers, made short and safe to show."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

_LONGEST_WEIGHTS = 80


def printable(text: str) -> str:
    """Control characters become escapes: a terminal would obey them, and XML forbids them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


def duration(seconds: float) -> str:
    """With three digits, such as "1.25 s" or "340 µs"."""
    for unit, scale in ("s", 1), ("ms", 1e3), ("µs", 1e6):  # noqa: B007
        if (number := seconds * scale) >= 1:
            break
    decimals = max(0, 3 - len(str(int(number))))
    return f"{number:,.{decimals}f} {unit}"


def joined_axes(axes: Iterable[str], sizes: Mapping[str, int]) -> str:
    """`axes` as text, such as "data,model". Those of size 1 change nothing, and are left out."""
    return ",".join(axis for axis in axes if sizes[axis] > 1)


def short(paths: Sequence[str]) -> str:
    """As many parts of the paths as fit in a line."""
    for depth in range(1 + max(path.count("/") for path in paths), 0, -1):
        if len(text := compact(paths, depth)) <= _LONGEST_WEIGHTS:
            return text
    return f"{text[:_LONGEST_WEIGHTS]}... ({count(len(set(paths)), 'weight')})"


def ranges(numbers: Iterable[int]) -> str:
    """`numbers` as text with runs shortened, such as "0-3,7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def compact(paths: Iterable[str], depth: int | None = None) -> str:
    """`paths` as short text, such as "embed, layers/{0-3}/{k,q,v}".

    Parts beyond `depth` become a star.
    """
    split = [path.split("/") for path in paths]
    if depth is not None:
        split = [[*parts[:depth], "*"] if len(parts) > depth else parts for parts in split]
    return ", ".join(_branches(split))


def _branches(paths: Sequence[Sequence[str]]) -> list[str]:
    """Siblings with the same paths below them are written once: 0/k, 1/k become "{0-1}/k"."""
    below: dict[str, list[Sequence[str]]] = defaultdict(list)
    for first, *rest in filter(None, paths):
        below[first].append(rest)
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for first, rests in below.items():
        alike[tuple(_branches(rests))].append(first)
    found = []
    for endings, firsts in alike.items():
        names = _numbered(firsts)
        found += [f"{_braced(names)}/{_braced(endings)}"] if endings else names
    return found


def _numbered(names: Sequence[str]) -> list[str]:
    """Names that differ only in a final number are written once, such as "Dense_{0-2}"."""
    stems: dict[str, list[int]] = defaultdict(list)
    plain = []
    for name in names:
        stem = name.rstrip("0123456789")
        digits = name[len(stem) :]
        if digits and len(digits) < 10 and str(int(digits)) == digits:
            stems[stem].append(int(digits))
        else:
            plain.append(name)
    for stem, numbers in stems.items():
        plain.append(f"{stem}{{{ranges(numbers)}}}" if len(numbers) > 1 else f"{stem}{numbers[0]}")
    return plain


def _braced(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{{{','.join(names)}}}"
