"""The self-test's output, and the time limit on each of its rows.

The table is written twice. On standard error it grows as the cases run, with a case's name before
its verdict, so it shows the case at fault even if XLA aborts the process. Libraries' logs break
those lines up, so at the end, or on a hang, it goes to standard output in one piece.
"""

import contextlib
import faulthandler
import importlib.metadata
import os
import platform
import re
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import jax

GRACE_SECONDS = 10
"""How much longer the other processes wait, so that the one which prints is the first to end."""

_PACKAGES = re.compile(r"(jax|jaxlib|jaxpipe|libtpu|numpy|optax|orbax|nvidia.(nccl|cudnn))([-_]|$)")
_VARIABLES = re.compile(r"(JAX|XLA|NCCL|LIBTPU)_|CUDA_(VISIBLE|DEVICE)_")
_SECRETS = re.compile(r"TOKEN|SECRET|PASSWORD|KEY")


class Verdicts:
    """The table. Every process keeps one, and only one of them `prints`."""

    def __init__(self, time_limit: float, prints: bool = True) -> None:
        self.time_limit, self.prints = time_limit, prints
        self.counts = Counter[str]()
        self._started, self._text = time.monotonic(), ""

    def say(self, text: str, end: str = "\n") -> None:
        self._text += text + end
        if self.prints:
            print(text, end=end, file=sys.stderr, flush=True)

    def head(self, environment: Mapping[str, str]) -> None:
        """What a bug report needs to say of the job."""
        packages = {each.name or "": each.version for each in importlib.metadata.distributions()}
        versions = [
            f"{name} {packages[name]}" for name in sorted(filter(_PACKAGES.match, packages))
        ]
        kinds = Counter(device.device_kind for device in jax.devices())
        devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        self.say(f"Python:      {platform.python_version()} on {platform.platform()}")
        self.say(f"Packages:    {', '.join(versions)}")
        self.say(f"Backend:     {' '.join(jax.devices()[0].client.platform_version.split())}")
        self.say(f"Devices:     {devices}")
        self.say(f"Processes:   {jax.process_count()}")
        for name in sorted(filter(_VARIABLES.match, environment)):
            self.say(f"Environment: {name}={'...' if _SECRETS.search(name) else environment[name]}")
        self.say(f"\n{'case':32}{'mesh':26}{'verdict':9}{'error':>7}{'seconds':>9}")

    def skip(self, name: str, reason: str) -> None:
        self.counts["skipped"] += 1
        self.say(f"{name:32}{'':26}skipped  {reason}")

    def run(self, name: str, sizes: Mapping[str, int], check: Callable[[], float | None]) -> None:
        """Adds a row for `check`, which returns its largest error or raises."""
        mesh = " ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1)
        self.say(f"{name:32}{mesh or 'one device':25} ", end="")
        start, error, problem = time.monotonic(), None, ""
        with self.limited(name):
            try:
                error = check()
            except Exception as failure:
                traceback.print_exc()
                problem = f"  {type(failure).__name__}: {failure}".partition("\n")[0][:300]
        verdict = "FAILED" if problem else "passed"
        self.counts[verdict] += 1
        shown = "" if error is None else f"{error:.1e}"
        self.say(f"{verdict:9}{shown:>7}{time.monotonic() - start:9.1f}{problem}")

    def finish(self, remark: str = "") -> None:
        """Prints the whole table, with its totals."""
        listed = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        totals = f"{listed}, in {time.monotonic() - self._started:.0f} s. {remark}".strip()
        if self.prints:
            print(f"\n==== jaxpipe's self-test ====\n{self._text}\n{totals}", flush=True)

    @contextlib.contextmanager
    def limited(self, name: str) -> Iterator[None]:
        """Ends the process with status 1 if the block takes too long.

        Nothing can interrupt a hung collective. A timer's thread reports it, and if the hung call
        holds the interpreter's lock, `faulthandler` ends the process a little later without it.
        """
        seconds = self.time_limit + (0 if self.prints else GRACE_SECONDS)
        timer = threading.Timer(seconds, self._give_up, [name])
        timer.daemon = True
        timer.start()
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS / 2, exit=True, file=2)
        try:
            yield
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _give_up(self, name: str) -> None:
        self.counts["HUNG"] += 1
        self.say("HUNG")
        faulthandler.dump_traceback(file=2)
        self.finish(
            f"'{name}' did not end within {self.time_limit:g} s, and nothing after it was run. "
            "--skip leaves a case out, and --time-limit gives a slow machine longer."
        )
        os._exit(1)
