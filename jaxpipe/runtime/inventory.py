"""Telling the files that Orbax writes from all others, which a save must never delete.

A folder is a `pathlib.Path`, or an `etils.epath.Path` in an object store. Another job may move it
at any moment, so what vanishes while it is listed counts as absent.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

FIRST_FILE, LAST_FILE = "_CHECKPOINT_METADATA", "commit_success.txt"

IN_PLACE = {"jaxpipe": "written in place"}
"""In the first file, it says that the checkpoint is unfinished until it has the last one."""

_FOLDERS = re.compile(r"array_metadatas|d|ocdbt\.process_\d+(/d)?")
_FILES = re.compile(
    r"""
    ( _CHECKPOINT_METADATA | _METADATA | _sharding | _strings\.json | commit_success\.txt
    | array_metadatas/process_\d+
    | (ocdbt\.process_\d+/)? (manifest\.ocdbt | d/[0-9a-f]{32})
    ) (\.__lock)?  # TensorStore's name for a file that it is still writing.
    """,
    re.VERBOSE,
)


def names_in(folder: Any) -> set[str]:
    """What `folder` holds. A file, or a path with nothing there, holds nothing."""
    try:
        entries = set(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return set()
    if not isinstance(folder, Path):
        # etils hides an editor's backups, and may list a store's placeholder for the folder.
        entries = {*entries, *folder.glob("*~"), *folder.glob(".*~")} - {folder}
    return {entry.name for entry in entries}


def is_checkpoint(names: set[str]) -> bool:
    """Whether a folder with these names is a checkpoint, though perhaps a damaged one."""
    return len(names & {FIRST_FILE, "_METADATA", "manifest.ocdbt"}) >= 2


def foreign(folder: Any, prefix: str = "") -> list[str]:
    """What Orbax didn't write in the checkpoint `folder`, at any depth, as relative paths."""
    found = []
    for name in sorted(names_in(folder)):
        entry, relative = folder / name, prefix + name
        if os.path.islink(entry):
            found.append(relative)
        elif _FOLDERS.fullmatch(relative) and not entry.is_file():
            found += foreign(entry, f"{relative}/")
        elif not _FILES.fullmatch(relative) or entry.is_dir():
            found.append(relative)
    return found


def is_vacant(folder: Any) -> bool:
    """Whether `folder` has nothing, or only what an interrupted save has left.

    A missing commit file doesn't show that. An older Orbax wrote none where it could rename, and
    such a checkpoint may have been copied here. It does have the time of its commit.
    """
    if not folder.is_dir():
        return not folder.is_file()
    names = names_in(folder)
    if FIRST_FILE not in names:
        return not names
    if LAST_FILE in names or foreign(folder):
        return False
    try:
        record = json.loads((folder / FIRST_FILE).read_text())
    except ValueError:
        return names == {FIRST_FILE}
    return not record.get("commit_timestamp_nsecs") or record.get("custom_metadata") == IN_PLACE


def discard_unfinished(folder: Any) -> None:
    """Leaves the first file, so that what is left is still known as unfinished after a kill."""
    if not folder.exists():
        return
    for name in names_in(folder) - {FIRST_FILE}:
        if (folder / name).is_dir():
            (folder / name).rmtree()
        else:
            (folder / name).unlink()
