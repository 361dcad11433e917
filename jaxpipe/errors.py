"""What jaxpipe raises and warns with."""

import warnings


class JaxpipeError(Exception):
    """The base of every refusal. It is raised before anything runs or is donated."""


class JaxpipeWarning(UserWarning):
    """The step is right, but probably not what its author meant, or slower than it could be."""


def located(message: str, where: str) -> str:
    """`message`, followed by the user's line if it is known."""
    return f"{message}\n  at {where}" if where else message


def warn(message: str, where: str = "") -> None:
    warnings.warn(located(message, where), JaxpipeWarning, stacklevel=2)
