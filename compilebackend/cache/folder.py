"""A folder of checksummed entries that many processes may share.

Entries hold pickles and machine code, so whoever can write one can run code in this process. An entry is
therefore read only if it, and its folder, belong to this user or to root and nobody else may write them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import re
import stat
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from compilebackend.passes import diagnostics
from compilebackend.passes.memo import ON_DISK

LIMIT_BYTES = 1 << 30  # a language model's training step takes a megabyte or two
TRIMS_PER_FILL = 64  # the folder is listed about this often while the limit's worth is written
TRIMMED_SHARE = 7 / 8  # of the limit: leaves room for what is written before the next listing
ABANDONED_SECONDS = 3600  # after which the writer of a partial file has surely died

_SUBFOLDER = "cb-entries"  # the folder that the user names may hold anything else
_PARTIAL = "partial"
_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\.(?:({'|'.join(ON_DISK)})|\w+\.{_PARTIAL})")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Neither a link nor a pipe is an entry.
_READ_FLAGS = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


class Usage(NamedTuple):
    entries: int = 0
    bytes: int = 0


class _File(NamedTuple):
    last_used: float
    size: int
    kind: str
    path: Path


@dataclasses.dataclass(frozen=True)
class Folder:
    """Keys are SHA-256 digests in hexadecimal. Nothing is locked: a file appears whole or not at all."""

    path: Path
    limit: int = LIMIT_BYTES
    artifacts: Any = None  # `torch_private.precompile`, which the command line would be slow to import

    @staticmethod
    def at(root: Path | None) -> Folder:
        """None stands for the user's own cache folder."""
        if root is None:
            root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "compilebackend")
        return Folder(root.absolute() / _SUBFOLDER)

    def read(self, kind: str, key: str) -> bytes | None:
        """Also from what `torch.compiler.load_cache_artifacts` has brought."""
        if self._is_exposed():
            return None
        path = self.path / f"{key}.{kind}"
        sealed = _sealed(path, path.name, self.limit)
        for other in self.artifacts.loaded_artifacts(path.name) if self.artifacts and not sealed else ():
            sealed = sealed or _sealed(other, path.name, self.limit)
        if sealed is None:
            return None
        with contextlib.suppress(OSError):  # a read-only cache still hits
            os.utime(path)
        if self.artifacts:
            self.artifacts.record_artifact(path.name, sealed)
        return zlib.decompress(sealed[_CHECKSUM_BYTES:])

    def write(self, kind: str, key: str, content: bytes) -> None:
        path, packed = self.path / f"{key}.{kind}", zlib.compress(content, level=1)
        checksum = _checksum(path.name, packed)
        if self.artifacts:
            self.artifacts.record_artifact(path.name, checksum + packed)
        if len(packed) > self.limit * TRIMMED_SHARE or self._is_exposed():
            return
        try:
            os.makedirs(self.path.parent, mode=0o700, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            _replace(path, checksum + packed)
            # The checksum serves as a die, so that processes share the work with no count to agree on.
            if int.from_bytes(checksum, "big") % self.limit < (len(checksum) + len(packed)) * TRIMS_PER_FILL:
                self.trim()
        except OSError as error:
            self._warn(f"cannot be written ({error.strerror}), so later processes will compile again.")

    def trim(self) -> None:
        """Removes abandoned files, and the entries used least recently if the folder is nearly full."""
        files = self._files()
        excess = sum(file.size for file in files) - self.limit * TRIMMED_SHARE
        for file in files:
            abandoned = time.time() - file.last_used > ABANDONED_SECONDS
            if abandoned if file.kind == _PARTIAL else excess > 0:
                file.path.unlink(missing_ok=True)
                excess -= file.size

    def usage(self) -> dict[str, Usage]:
        files = self._files()
        kinds = sorted({file.kind for file in files})
        return {kind: _usage([file for file in files if file.kind == kind]) for kind in kinds}

    def clear(self) -> Usage:
        for file in (files := self._files()):
            file.path.unlink(missing_ok=True)
        return _usage(files)

    def problem(self) -> str | None:
        """Why entries cannot be read or written, as the end of a sentence about the folder."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir():
            return f"cannot be made, since {nearest} is not a folder"
        if nearest == self.path and (exposure := _exposure(nearest.stat())):
            return exposure
        return None if os.access(nearest, os.W_OK | os.X_OK) else "cannot be written"

    def _files(self) -> list[_File]:
        """The least recently used first."""
        found = []
        for path in self.path.iterdir() if self.path.is_dir() else ():
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                if (match := _OWN_FILE.fullmatch(path.name)) and stat.S_ISREG(
                    (facts := path.lstat()).st_mode
                ):
                    found.append(_File(facts.st_mtime, facts.st_size, match[1] or _PARTIAL, path))
        return sorted(found)

    def _is_exposed(self) -> bool:
        try:
            exposure = _exposure(self.path.stat())
        except OSError:
            return False
        if exposure:
            self._warn(f"is not used, since it {exposure} and its entries are run as code.")
        return bool(exposure)

    def _warn(self, trouble: str) -> None:
        advice = "CB_CACHE_DIR names another folder, and CB_CACHE=0 turns the cache off."
        diagnostics.warn_once((__name__, self.path), f"the cache in {self.path} {trouble} {advice}")


def _usage(files: list[_File]) -> Usage:
    return Usage(len(files), sum(file.size for file in files))


def _exposure(facts: os.stat_result) -> str | None:
    if not hasattr(os, "geteuid"):  # Windows, where the user's profile is private and modes say nothing
        return None
    if facts.st_uid not in (os.geteuid(), 0):
        return "belongs to another user"
    return "may be written by other users" if facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


def _sealed(path: Path, name: str, limit: int) -> bytes | None:
    """The file's checksum and content, if it is whole and may be trusted as the entry of that name."""
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, _READ_FLAGS)) as file:
            facts = os.fstat(file.fileno())  # of what was opened, which a rename cannot swap
            if not stat.S_ISREG(facts.st_mode) or facts.st_size > limit or _exposure(facts):
                diagnostics.log("cache", f"ignored {path}: cb did not leave it so")
                return None
            sealed = file.read()
    except OSError:
        return None
    if sealed[:_CHECKSUM_BYTES] != _checksum(name, sealed[_CHECKSUM_BYTES:]):
        diagnostics.log("cache", f"ignored {path}: it is damaged")
        return None
    return sealed


def _checksum(name: str, packed: bytes) -> bytes:
    """It covers the name, so that one entry cannot pass for another."""
    return hashlib.sha256(name.encode() + packed).digest()


def _replace(path: Path, content: bytes) -> None:
    """With no sync: what a power cut leaves fails its checksum."""
    descriptor, partial = tempfile.mkstemp(f".{_PARTIAL}", f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        with contextlib.suppress(FileNotFoundError):  # the cache was cleared meanwhile
            os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise
