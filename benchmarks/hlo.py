"""Reading the text of a compiled XLA program."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*)$")
_CALLS = re.compile(
    r"\b(?:body|calls|to_apply|true_computation|false_computation|branch_computations)="
    r"(\{[^}]*\}|%[\w.-]+)"
)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], dtype: Any) -> "Array":
        """From NumPy's name for the type to XLA's."""
        name = str(dtype).replace("float", "f").replace("uint", "u").replace("int", "s")
        return Array(name.replace("bool", "pred"), shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Instruction:
    """`rest` is the text of the operands and attributes."""

    is_root: bool
    name: str
    type: str
    opcode: str
    rest: str

    @property
    def arrays(self) -> list[Array]:
        found = _ARRAY.findall(self.type)
        return [Array(t, tuple(int(n) for n in dims.split(",") if n)) for t, dims in found]

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition("), ")[0])

    @property
    def callees(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLS.findall(self.rest)))


class Module:
    """Computations by name. After compiling, their instructions are in the order that they run."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                instructions = self.computations[header[2]] = []
                if header[1]:
                    self.entry = header[2]
            elif self.computations and (match := _INSTRUCTION.match(line)):
                instructions.append(Instruction(bool(match[1]), *match.groups()[1:]))

    def walk(self, computation: str) -> Iterator[tuple[Instruction, tuple[Instruction, ...]]]:
        """Each instruction that `computation` reaches, with its callers, the outermost first."""
        for instruction in self.computations[computation]:
            yield instruction, ()
            for callee in instruction.callees:
                for inner, callers in self.walk(callee):
                    yield inner, (instruction, *callers)
