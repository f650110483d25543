"""Decides whether an export may be written to a path."""

import os

from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._base.files import PathLike, reading
from jdl._base.formats import foreign_format


def check_destination(path: PathLike) -> None:
    if name := foreign_format(path):
        raise JdlError(f"{path}: jdl does not write the {name} format; export a .onnx file, and convert that")
    if not os.path.isfile(path):  # noqa: PTH113, as pathlib's raises for a name that is too long
        return
    # Protobuf writes fields in order, so a file begins with its one-byte IR version and its producer.
    mark = require("onnx", "export").ModelProto(ir_version=1, producer_name="jdl").SerializeToString()
    with reading(path, JdlError) as file:
        start = file.read(len(mark))
    if start and start[2:] != mark[2:]:
        raise JdlError(f"{path}: is there already, and is not an ONNX file that jdl wrote; choose another name")
