"""Reading the text of a compiled XLA program."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Group = tuple[int, ...]
"""The devices of one collective, in its order. Each is numbered by its place in the flat mesh."""

_COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"\s+(ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z][a-z0-9-]*)\((.*?)\)(?:, (.*))?$"
)
_STARTS_INSTRUCTION = re.compile(r"\s+(ROOT )?%\S+ = ")
_ENDS_COMPUTATION = re.compile(r'\}(, execution_thread=".*")?$')
_COMMENT = re.compile(r"/\*.*?\*/")
_CALLS = re.compile(
    r"\b(?:body|calls|to_apply|true_computation|false_computation|branch_computations)="
    r"(\{[^}]*\}|%[\w.-]+)"
)
_TRANSFER = re.compile(r"all-|collective-|send|recv")
_PEERS = re.compile(r"(?:^|, )(?:replica_groups|source_target_pairs)=")
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\](?:\{([\d,]*))?")


def numbers(text: str | None) -> tuple[int, ...]:
    """The integers in `text`."""
    return tuple(map(int, re.findall(r"-?\d+", text or "")))


@dataclass(frozen=True)
class ArrayType:
    """The type of an array, with XLA's name for its dtype."""

    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], dtype: Any) -> "ArrayType":
        """From NumPy's name for the type to XLA's."""
        name = str(dtype).replace("float", "f").replace("uint", "u").replace("int", "s")
        return ArrayType(name.replace("bool", "pred"), shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Instruction:
    """One line: `%name = type opcode(inside), rest`.

    Attributes:
      inside: The operands, a parameter's number, or a constant's value.
      rest: The attributes.
    """

    is_root: bool
    name: str
    type: str
    opcode: str
    inside: str
    rest: str

    @cached_property
    def arrays(self) -> list[ArrayType]:
        """The result, or the leaves of a tuple."""
        return [ArrayType(dtype, numbers(shape)) for dtype, shape, _ in _ARRAY.findall(self.type)]

    @cached_property
    def layouts(self) -> list[tuple[int, ...]]:
        """For each of `arrays`, its dimensions in memory, from the innermost out."""
        return [numbers(order) for _, _, order in _ARRAY.findall(self.type)]

    @cached_property
    def operands(self) -> list[str]:
        return [] if self.opcode == "constant" else _NAME.findall(self.inside)

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in the attributes."""
        found = re.search(pattern, self.rest)
        return found[1] if found else None

    def called(self, attribute: str) -> str:
        """The computation that `attribute` names, such as a loop's "body" or "condition"."""
        name = self.find(rf"\b{attribute}=%([\w.-]+)")
        if name is None:
            raise LookupError(f"{self.name} has no {attribute}.")
        return name

    @cached_property
    def callees(self) -> list[str]:
        """The computations that it calls, but for a loop's condition.

        A conditional's are in the order of their operands, so the true one is before the false one.
        """
        return _NAME.findall(" ".join(_CALLS.findall(self.rest)))

    @cached_property
    def index(self) -> int:
        """Which element a `get-tuple-element` takes."""
        return numbers(self.find(r"^index=(\d+)"))[0]

    @cached_property
    def known_trips(self) -> int | None:
        """The trips of a loop, if XLA has counted them."""
        trips = self.find(r'"known_trip_count":\{"n":"(\d+)"')
        return None if trips is None else int(trips)

    @cached_property
    def collective(self) -> str | None:
        """The kind of collective that it runs or starts, such as "all-gather"."""
        kind = self.opcode.removesuffix("-start")
        return kind if kind in _COLLECTIVES else None

    @property
    def communicates(self) -> bool:
        """Whether it looks like a transfer between devices, of a kind that is known or not."""
        if self.opcode.endswith(("-done", "-update")) or "is_host_transfer=true" in self.rest:
            return False
        return bool(_TRANSFER.match(self.opcode) or _PEERS.search(self.rest))

    @property
    def description(self) -> str:
        """For messages: what it is, and the name scopes of the op that it came from."""
        origin = self.find(r'op_name="([^"]*)"')
        return f"{self.opcode.removesuffix('-start')} ({origin or self.name})"

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The sources and targets of a `collective-permute`."""
        ends = numbers(self.find(r"source_target_pairs=\{(\{.*?\})\}"))
        return list(zip(ends[::2], ends[1::2], strict=True))

    def groups(self, devices: int) -> list[Group]:
        """The groups of any other collective, in a program for that many `devices`.

        XLA writes them as lists, as a reshaped range, or as axes of a mesh.
        """
        text = self.rest.partition("replica_groups=")[2]
        if listed := re.match(r"\{(\{.*?\})\}", text):
            return [numbers(group) for group in listed[1].split("},")]
        if reshaped := re.match(r"\[(\d+,\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", text):
            table = _device_list(reshaped[2]).reshape(numbers(reshaped[1]))
        elif mesh := re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text):
            table = _along_axes(mesh[1], mesh[2], mesh[3])
        elif text.startswith("{}") or not text:
            table = np.arange(devices)[None]
        else:
            raise ValueError(f"{self.name} has groups in an unknown form: {text[:60]}")
        return [tuple(group) for group in table.tolist()]


def _device_list(text: str) -> np.ndarray:
    """Devices that are listed, or written as a transposed range, such as `[2,4]T(1,0)`."""
    if not text.startswith("["):
        return np.array(numbers(text))
    shape, _, order = text.partition("T")
    devices = np.arange(math.prod(numbers(shape))).reshape(numbers(shape))
    return devices.transpose(numbers(order)).ravel() if order else devices.ravel()


def _along_axes(mesh: str, devices: str | None, chosen: str) -> np.ndarray:
    """A row for each group of a collective over the `chosen` axes of a `mesh`.

    A mesh is written `'a'=2,'b'=8`. The choice `'b':(2)2` is the part of b that has size 2, and
    comes after parts whose sizes multiply to 2.

    A device's number has a digit for each axis. With the chosen digits set to 0, it is the number
    of the `first` device of its group. The chosen digits alone say which `member` it is.
    """
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    names, count = list(sizes), math.prod(sizes.values())
    first, member = np.arange(count), np.zeros(count, int)
    for name, before, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen):
        size = int(part or sizes[name])
        stride = math.prod(sizes[axis] for axis in names[names.index(name) :])
        stride //= int(before or 1) * size
        digit = np.arange(count) // stride % size
        first, member = first - digit * stride, member * size + digit
    places = np.lexsort((member, first)).reshape(-1, member.max() + 1)
    return _device_list(devices)[places] if devices else places


class Module:
    """Computations by name. After compiling, their instructions are in the order that they run.

    Attributes:
      entry: The name of the computation that is the program.
      unread: The instructions that weren't understood, and the headers of rootless computations.
    """

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        self.unread: list[str] = []
        self.entry = ""
        for header, lines in _computations(text):
            instructions = self.computations[header[2]] = []
            self.entry = header[2] if header[1] else self.entry
            for line in lines:
                if match := _INSTRUCTION.match(_COMMENT.sub("", line)):
                    instructions.append(Instruction(bool(match[1]), *match.groups("")[1:]))
                else:
                    self.unread.append(line)
            if not any(each.is_root for each in instructions):
                self.unread.append(header[0])

    @property
    def instructions(self) -> Iterator[Instruction]:
        """Those of all computations."""
        return itertools.chain.from_iterable(self.computations.values())

    def root(self, computation: str) -> Instruction:
        """The instruction whose value is the result of `computation`."""
        return next(each for each in reversed(self.computations[computation]) if each.is_root)

    def walk(self, computation: str) -> Iterator[tuple[Instruction, tuple[Instruction, ...]]]:
        """Each instruction that `computation` reaches, with its callers, the outermost first."""
        for instruction in self.computations[computation]:
            yield instruction, ()
            for callee in instruction.callees:
                for inner, callers in self.walk(callee):
                    yield inner, (instruction, *callers)


def _computations(text: str) -> Iterator[tuple[re.Match[str], list[str]]]:
    """Each computation's header, and a line for each of its instructions.

    An attribute can hold line breaks, as the JSON of a Pallas kernel's metadata does.
    """
    header, lines = None, list[str]()
    for line in text.split("\n"):
        if found := _COMPUTATION.match(line):
            if header:
                yield header, lines
            header, lines = found, []
        elif _STARTS_INSTRUCTION.match(line):
            lines.append(line)
        elif lines and not _ENDS_COMPUTATION.match(line):
            lines[-1] += line
    if header:
        yield header, lines
