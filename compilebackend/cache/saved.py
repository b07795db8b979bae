"""The stored format of a shipped graph, which every later release has to read. See docs/shipping.md."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import struct
import zlib
from typing import Any

MAGIC = b"cb graph"
VERSION = 1

_HEADER = struct.Struct(">8sIQQ32s")  # magic, version, the lengths of the two parts, their SHA-256


@dataclasses.dataclass(frozen=True)
class Saved:
    graph: list[Any]  # as `portable.encode` gives it
    options: dict[str, Any]
    devices: list[str]
    built_for: dict[str, str]  # only a process that agrees with all of it may look into `built`
    built: bytes

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name != "built"}
        parts = zlib.compress(json.dumps(fields).encode()), zlib.compress(self.built, level=1)
        body = b"".join(parts)
        return _HEADER.pack(MAGIC, VERSION, *map(len, parts), hashlib.sha256(body).digest()) + body

    @staticmethod
    def from_bytes(data: bytes) -> Saved:
        if not data or not MAGIC.startswith(data[: len(MAGIC)]):
            raise ValueError("cb: this is not a graph that cb saved")
        if len(data) < _HEADER.size:
            raise ValueError("cb: the saved graph is truncated")
        _, version, first, second, checksum = _HEADER.unpack_from(data)
        if version > VERSION:
            raise ValueError(
                f"cb: the graph has format {version}, and this release reads up to {VERSION}. Upgrade cb."
            )
        if len(body := data[_HEADER.size :]) < first + second:
            raise ValueError("cb: the saved graph is truncated")
        if hashlib.sha256(body).digest() != checksum:
            raise ValueError("cb: the saved graph is damaged: its checksum does not match")
        return Saved(**json.loads(zlib.decompress(body[:first])), built=zlib.decompress(body[first:]))
