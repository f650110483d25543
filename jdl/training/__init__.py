"""Training: `train` does all of it, and `refit` and the `darknet_` functions are parts for a loop of your own."""

from jdl._modules.tensors import restore
from jdl.darknet.training import darknet_loss, darknet_optimizer, darknet_schedule
from jdl.training._record import Progress
from jdl.training._refitting import refit  # noqa: F401 - public as jdl.refit
from jdl.training._settings import Settings
from jdl.training._train import Result, preview, train

__all__ = [
    "Progress",
    "Result",
    "Settings",
    "darknet_loss",
    "darknet_optimizer",
    "darknet_schedule",
    "preview",
    "restore",
    "train",
]
