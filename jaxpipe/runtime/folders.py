"""Replacing a checkpoint's folder so that a complete checkpoint survives a kill at any moment.

Folders can't be swapped in one rename, so the old one steps aside first. If the run dies just
then, the old one is found there. The other folders' names start with a dot, so a listing shows only
complete checkpoints.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from jaxpipe.errors import JaxpipeError


@dataclass(frozen=True)
class Folder:
    """A checkpoint's place in a file system."""

    path: Path

    @property
    def draft(self) -> Path:
        """Where a new checkpoint is written."""
        return self.path.with_name(f".{self.path.name}.new")

    @property
    def _aside(self) -> Path:
        return self.path.with_name(f".{self.path.name}.old")

    @property
    def current(self) -> Path:
        """Where the last complete checkpoint is, if there is one."""
        return self._aside if self._aside.exists() and not self._is_taken() else self.path

    def _is_taken(self) -> bool:
        """An empty folder doesn't count: a script may make it before it looks for a checkpoint."""
        return any(self.path.iterdir()) if self.path.is_dir() else self.path.exists()

    def refuse_loss(self, overwrite: bool) -> None:
        """Refuses to save over anything but a checkpoint, and over that without `overwrite`."""
        if not any((self.current / name).exists() for name in ("_METADATA", "manifest.ocdbt")):
            raise JaxpipeError(
                f"{self.path} exists and is not a checkpoint, so even overwrite=True won't "
                "replace it. Save to another path."
            )
        if not overwrite:
            raise JaxpipeError(f"{self.path} exists. Save to another path, or pass overwrite=True.")

    def publish(self) -> None:
        """Puts the draft in the old checkpoint's place."""
        if self._is_taken():
            shutil.rmtree(self._aside, ignore_errors=True)
            os.rename(self.path, self._aside)
        os.rename(self.draft, self.path)
        # Renamed first, since a half-deleted folder must never be taken for the old checkpoint.
        if self._aside.exists():
            os.rename(self._aside, self.draft)
            shutil.rmtree(self.draft, ignore_errors=True)
