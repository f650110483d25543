"""The fused ops, one to a file."""

from jdl._graph.nodes.activate import Activate
from jdl._graph.nodes.add import Add
from jdl._graph.nodes.concat import Concat
from jdl._graph.nodes.conv import Conv
from jdl._graph.nodes.max_pool import MaxPool
from jdl._graph.nodes.reorg import Reorg
from jdl._graph.nodes.slice_channels import SliceChannels
from jdl._graph.nodes.upsample import Upsample
from jdl._graph.op import Op

# Where two match the same equation, the first wins.
OPS: tuple[type[Op], ...] = (Conv, Activate, Add, MaxPool, Upsample, Reorg, Concat, SliceChannels)
