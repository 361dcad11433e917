"""Finds the user's line in JAX's record of a Python stack, for errors and for the plan."""

import os
import site
import sysconfig
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util

_OURS = str(Path(__file__).parents[1]) + os.sep
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *site.getsitepackages())
_LIBRARIES = (_OURS, "<frozen", *(path + os.sep for path in (*_INSTALLED, *jax.__path__)))
source_info_util.register_exclusion(_OURS)


def is_users_file(name: str) -> bool:
    """Whether a source file is neither jaxpipe's, Python's nor an installed library's."""
    return not name.startswith(_LIBRARIES)


def users_line() -> str:
    """Where the user's code is now, such as "train.py:41, in train_step"."""
    return describe_source(source_info_util.current())


def describe_source(source: Any) -> str:
    """The innermost line that is not an installed library's; failing that, not JAX's."""
    for frame in source.traceback.frames if source.traceback else ():
        if is_users_file(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}, in {frame.function_name}"
    place, _, function = source_info_util.summarize(source).partition(" (")
    return f"{place.rpartition(':')[0]}, in {function.removesuffix(')')}" if function else place
