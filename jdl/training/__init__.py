"""Training: `train` does all of it, and the `darknet_` functions are parts for a loop of your own."""

from jdl._modules.tensors import restore
from jdl.darknet.training import darknet_loss, darknet_optimizer, darknet_schedule
from jdl.training._settings import Settings
from jdl.training._train import Result, preview, train

__all__ = ["Result", "Settings", "darknet_loss", "darknet_optimizer", "darknet_schedule", "preview", "restore", "train"]
