"""The fused ops, one to a file. A new file needs no entry here, unless other code refers to its op by name."""

import importlib
import pkgutil

from jdl._graph.nodes.activate import Activate
from jdl._graph.nodes.add import Add
from jdl._graph.nodes.concat import Concat
from jdl._graph.nodes.conv import Conv
from jdl._graph.nodes.equations import NativeEquation
from jdl._graph.nodes.max_pool import MaxPool
from jdl._graph.nodes.quantize import Quantize
from jdl._graph.nodes.reorg import Reorg
from jdl._graph.nodes.slice_channels import SliceChannels
from jdl._graph.nodes.upsample import Upsample
from jdl._graph.op import Op

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")

OPS = tuple(sorted([*Op.__subclasses__(), *Conv.__subclasses__()], key=lambda op: (-op.precedence, op.__name__)))

__all__ = [
    "OPS",
    "Activate",
    "Add",
    "Concat",
    "Conv",
    "MaxPool",
    "NativeEquation",
    "Quantize",
    "Reorg",
    "SliceChannels",
    "Upsample",
]
