"""Trying one case, and judging what comes of it."""

import os
import time
import traceback
import warnings
from contextlib import nullcontext

import jaxpipe as jp
from fuzz import cpus, gpus, refusals
from fuzz.case import Case
from fuzz.compare import Mismatch
from fuzz.forms import programs_as_on
from fuzz.verdicts import NeedsDevice, Outcome


def judge(case: Case, platform: str) -> Outcome:
    """On "cpu" the case is run, and for "gpu" it is only compiled."""
    outcome = Outcome(case.seed, "ok", jaxpipe=os.path.dirname(jp.__file__))
    start = time.process_time()
    form = programs_as_on("gpu") if case.as_on_gpus and platform == "cpu" else nullcontext()
    try:
        with form, warnings.catch_warnings(action="ignore", category=jp.JaxpipeWarning):
            _try(case, platform, outcome)
    except Mismatch as mismatch:
        outcome.verdict, outcome.detail = "mismatch", str(mismatch)
    except NeedsDevice as need:
        outcome.verdict, outcome.detail = "needs_device", str(need)
    except Exception:
        outcome.verdict, outcome.detail = "error", traceback.format_exc()
    outcome.cpu_seconds = round(time.process_time() - start, 2)
    return outcome


def _try(case: Case, platform: str, outcome: Outcome) -> None:
    devices = {"cpu": cpus, "gpu": gpus}[platform]
    mesh = devices.make_mesh(case)
    try:
        devices.check(case, mesh, outcome)
    except jp.JaxpipeError as refusal:
        # A step that has been lowered has been accepted. It must compile, and take its own results.
        if outcome.program or not refusals.is_expected(case, mesh, refusal):
            raise
        outcome.verdict, outcome.detail = "refused", str(refusal)
