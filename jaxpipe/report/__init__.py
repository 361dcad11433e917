"""What a step will do, found without compiling it: as data, as text and as a picture."""

from jaxpipe.report.plan import Plan, make_plan

__all__ = ["Plan", "make_plan"]
