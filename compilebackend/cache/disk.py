"""Keeps Python values in the store, for the version of cb that made them."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle

import torch

from compilebackend.cache import environment, sources
from compilebackend.cache.folder import Folder
from compilebackend.passes.diagnostics import log
from compilebackend.settings import Settings
from compilebackend.torch_private.fakes import real_tensors


@dataclasses.dataclass(frozen=True)
class Disk:
    store: Folder
    version: str

    def get(self, kind: str, key: object) -> object | None:
        if (content := self.store.read(kind, self._name(key))) is None:
            return None
        try:
            with real_tensors():  # or constants would come back as fake tensors
                return pickle.loads(content)
        except Exception as error:
            log("cache", f"ignored a {kind} that cannot be read: {error!r}")
            return None

    def put(self, kind: str, key: object, value: object) -> None:
        try:
            with real_tensors():
                content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            log("cache", f"{kind} not kept: {error!r}")
            return
        if sources.version() == self.version:
            self.store.write(kind, self._name(key), content)

    def _name(self, key: object) -> str:
        return hashlib.sha256(ascii((self.version, environment.variables(), key)).encode()).hexdigest()


def open_disk(settings: Settings) -> Disk | None:
    if not settings.cache or torch.compiler.config.force_disable_caches:
        return None
    if (version := sources.version()) is None:
        log("cache", "not used: cb's source cannot be read, or has changed since this process imported it")
        return None
    return Disk(Folder.at(settings.cache_dir), version)
