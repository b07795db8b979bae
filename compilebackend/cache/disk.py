"""Keeps the memo's values in a folder, for the version of cb that made them."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle

import torch

from compilebackend.cache import environment, sources
from compilebackend.cache.fingerprint import giving_up
from compilebackend.cache.folder import Folder
from compilebackend.passes.diagnostics import log
from compilebackend.settings import Settings
from compilebackend.torch_private import precompile
from compilebackend.torch_private.fakes import real_tensors


@dataclasses.dataclass(frozen=True)
class Disk:
    folder: Folder
    version: str

    def get(self, kind: str, key: object) -> object | None:
        if (content := self.folder.read(kind, self._name(key))) is not None:
            # Constants would come back as fake tensors.
            with giving_up(f"ignored a {kind} that cannot be read"), real_tensors():
                return pickle.loads(content)
        return None

    def put(self, kind: str, key: object, value: object) -> None:
        content = None
        with giving_up(f"{kind} not kept"), real_tensors():
            content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if content and sources.version() == self.version:
            self.folder.write(kind, self._name(key), content)

    def _name(self, key: object) -> str:
        return hashlib.sha256(ascii((self.version, environment.variables(), key)).encode()).hexdigest()


def open_disk(settings: Settings) -> Disk | None:
    if not settings.cache or torch.compiler.config.force_disable_caches:
        return None
    if (version := sources.version()) is None:
        why = "cb's source cannot be read, or has changed since this process imported it"
        log("cache", f"not used: {why}", settings.log)
        return None
    return Disk(dataclasses.replace(Folder.at(settings.cache_dir), artifacts=precompile), version)
