"""One device's way through a program, with its clock."""

from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from checks.replay.integers import Integers
from checks.replay.kernels import Computation, by_name, bytes_of, time_kernel
from checks.replay.links import Links, Route
from checks.replay.steering import find_steering
from checks.replay.transfers import Transfer, Transfers, is_synchronous
from jaxpipe.compiled.hlo import Instruction, Module

HOST_READ_SECONDS = 15e-6
"""The host chooses every branch, and every trip of a loop that XLA couldn't count."""
CONTENTION = 0.15
"""How much slower kernels run beside a collective. Published measurements have 10 to 20%."""

HOST_READS = "reads by the host"
WAITING = "waiting for other ranks or links"
SLOWED = "kernels slowed by collectives"

_CALLS = "call", "call-start"  # Kernels on another stream take their time too.
_FREE_STARTS = "copy-start", "fusion-start"  # Copies to and from the host, and slices on the side.

Run = Generator[Transfer, None, Any]
"""Yields each transfer that the device has to wait for, and returns a value."""


@dataclass(frozen=True)
class Script:
    """A computation, reduced to the ops that a device has to look at each time.

    Attributes:
      steps: Each such op, after the seconds by cause of the kernels that come before it.
      last_kernels: Those that come after the last such op.
    """

    ops: Computation
    steps: list[tuple[Counter[str], Instruction]]
    last_kernels: Counter[str]
    root: str


class Program:
    """What all devices share: the scripts, and the integers that have been computed."""

    def __init__(self, module: Module) -> None:
        if module.unread:
            raise ValueError(f"The replay can't read this line: {module.unread[0][:200]}")
        self.module = module
        self.steering = find_steering(module)
        self.integers = Integers(module)
        self.scripts: dict[str, Script] = {}

    def script(self, computation: str) -> Script:
        if computation not in self.scripts:
            self.scripts[computation] = self._write_script(computation)
        return self.scripts[computation]

    def _write_script(self, computation: str) -> Script:
        ops, steps, kernels = by_name(self.module, computation), [], Counter[str]()
        for op in ops.values():
            is_control = op.opcode in ("while", "conditional", *_CALLS)
            if is_control or op.collective or _ends_collective(op, ops) or op in self.steering:
                steps.append((kernels, op))
                kernels = Counter()
            elif op.opcode.endswith("-start") and op.opcode not in _FREE_STARTS:
                raise NotImplementedError(f"The replay can't time {op.name}, a {op.opcode}.")
            cause, seconds = time_kernel(op, ops, self.module)
            kernels[cause] += seconds
        return Script(ops, steps, kernels, self.module.root(computation).name)


class Device:
    """`now` is its clock, and `spent` has the same seconds by cause."""

    def __init__(self, number: int, program: Program, links: Links, transfers: Transfers) -> None:
        self.number, self.program, self.links, self.transfers = number, program, links, transfers
        self.now = 0.0
        self.spent: Counter[str] = Counter()
        self.routes: dict[Instruction, Route] = {}

    def run(self) -> Run:
        return self._call(self.program.module.entry, None)

    def _spend(self, seconds_by_cause: dict[str, float]) -> None:
        self.now += sum(seconds_by_cause.values())
        self.spent.update(seconds_by_cause)

    def _call(self, computation: str, argument: Any) -> Run:
        """A body, a condition or a branch has one `argument`. Other parameters are unknown."""
        script, values = self.program.script(computation), {}
        for kernels, op in script.steps:
            self._spend(kernels)
            args = [values.get(name) for name in op.operands]
            if op.opcode == "parameter":
                values[op.name] = argument
            elif op.opcode == "partition-id":
                values[op.name] = np.array(self.number)
            elif op.opcode == "while":
                values[op.name] = yield from self._loop(op, args[0])
            elif op.opcode == "conditional":
                values[op.name] = yield from self._branch(op, args[0], args[1:])
            elif op.opcode in _CALLS:
                yield from self._call(op.called("to_apply"), None)
            elif op.collective and is_synchronous(op):
                yield from self._wait(self._issue(op, script.ops))
            elif op.collective:
                values[op.name] = self._issue(op, script.ops)
            elif _ends_collective(op, script.ops):
                if not is_synchronous(script.ops[op.operands[0]]):
                    yield from self._wait(args[0])
            else:
                values[op.name] = self.program.integers.evaluate(op, args, script.ops)
        self._spend(script.last_kernels)
        return values.get(script.root)

    def _loop(self, op: Instruction, state: Any) -> Run:
        body, condition = op.called("body"), op.called("condition")
        if op.known_trips is not None:
            for _ in range(op.known_trips):
                state = yield from self._call(body, state)
            return state
        while self._read(op, (yield from self._call(condition, state))):
            state = yield from self._call(body, state)
        return state

    def _branch(self, op: Instruction, choice: Any, operands: list[Any]) -> Run:
        """The true branch comes first, and an index out of range means the last."""
        index = self._read(op, choice)
        if choice.dtype == bool:
            index = 1 - index
        elif not 0 <= index < len(operands):
            index = -1
        return (yield from self._call(op.callees[index], operands[index]))

    def _read(self, op: Instruction, condition: Any) -> int:
        if condition is None:
            raise NotImplementedError(f"The replay can't follow {op.name}: it depends on data.")
        self._spend({HOST_READS: HOST_READ_SECONDS})
        return int(condition)

    def _issue(self, op: Instruction, around: Computation) -> Transfer:
        if op not in self.routes:
            nbytes = sum(bytes_of(around[name]) for name in op.operands)
            self.routes[op] = self.links.route(op, nbytes, self.number)
        return self.transfers.issue(op, self.routes[op], self.number, self.now)

    def _wait(self, transfer: Transfer) -> Run:
        """Of a transfer's time, what is left now is exposed. The rest has slowed kernels."""
        if transfer.end is None:
            yield transfer
        left = max(transfer.end - self.now, 0.0)
        exposed = min(left, transfer.route.seconds)
        hidden = transfer.route.seconds - exposed
        label = transfer.route.label
        self._spend({label: exposed, WAITING: left - exposed, SLOWED: CONTENTION * hidden})


def _ends_collective(op: Instruction, around: Computation) -> bool:
    if not op.opcode.endswith("-done") or op.opcode in ("copy-done", "fusion-done", "call-done"):
        return False
    if not around[op.operands[0]].collective:
        raise NotImplementedError(f"The replay can't find the collective that {op.name} ends.")
    return True
