"""What jaxpipe raises and warns with."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches


class JaxpipeError(Exception):
    """The base of every refusal. It is raised before anything runs or is donated.

    Attributes:
      where: The user's line, such as "train.py:41, in train_step", or "" if there is none to name.
        The message ends with it.
    """

    def __init__(self, *args: object, where: str = "") -> None:
        super().__init__(*((located(str(args[0]), where), *args[1:]) if where else args))
        self.where = where


class JaxpipeWarning(UserWarning):
    """The step is right, but probably not what its author meant, or slower than it could be."""


def located(message: str, where: str) -> str:
    """`message`, followed by the user's line if it is known."""
    return f"{message}\n  at {where}" if where else message


def warn(message: str, where: str = "") -> None:
    """Issues a `JaxpipeWarning` that names the user's line, `where`."""
    warnings.warn(located(message, where), JaxpipeWarning, stacklevel=2)


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A question that names the one of `known` nearest to `word`, after a space, or else ""."""
    closest = get_close_matches(str(word).lower(), known, n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""
