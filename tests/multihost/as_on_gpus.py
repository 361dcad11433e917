"""`python as_on_gpus.py MODULE ...` runs a module on CPUs, with the GPU's form of the loop."""

import runpy
import sys

from launcher import report

from benchmarks.launch import keep_gloo_on_loopback
from fuzz.forms import programs_as_on
from jaxpipe.backend import ticks

if __name__ == "__main__":
    keep_gloo_on_loopback()
    by_switch = ticks.by_switch

    def reported(*args):
        """Tells the test of the first guard that is staged in the GPU's way."""
        report("guards_as_on_gpus", True)
        ticks.by_switch = by_switch
        return by_switch(*args)

    ticks.by_switch = reported
    del sys.argv[0]
    with programs_as_on("gpu"):
        runpy.run_module(sys.argv[0], run_name="__main__")
