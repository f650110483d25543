"""The first 16 or 20 bytes of a weights file."""

import struct
from typing import NamedTuple


class Header(NamedTuple):
    major: int
    minor: int
    revision: int
    seen: int  # training images
    wide: bool  # `seen` takes 8 bytes

    @property
    def size(self) -> int:
        return 20 if self.wide else 16

    @property
    def transposed(self) -> bool:
        """Whether the matrices of [connected] layers are stored as [inputs, outputs]."""
        return self.major > 1000 or self.minor > 1000

    def to_bytes(self) -> bytes:
        return struct.pack("<iiiQ" if self.wide else "<iiiI", *self[:4])


NEW_HEADER = Header(0, 2, 5, 0, wide=True)


def parse_header(data: bytes, dialect: str) -> Header | None:
    """Parses the start of a weights file. Returns None if there are too few bytes."""
    if len(data) < 16:
        return None
    major, minor, revision = struct.unpack_from("<iii", data)
    wide = major * 10 + minor >= 2 and (dialect == "alexeyab" or max(major, minor) < 1000)
    if wide and len(data) < 20:
        return None
    return Header(major, minor, revision, struct.unpack_from("<Q" if wide else "<I", data, 12)[0], wide)


def is_early(start: bytes) -> bool:
    """Tells whether the file predates version numbers, and so begins with the rate, the momentum and the decay."""
    rate, momentum, decay = struct.unpack_from("<fff", start)
    return 0.1 <= momentum < 1 and 0 <= rate <= 1 and 0 <= decay <= 1
