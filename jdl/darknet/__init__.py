"""Darknet's cfg, weights and names files."""

from jdl.darknet import interfaces  # noqa: F401 - registers Network
from jdl.darknet._editing import save_cfg
from jdl.darknet._loading import load
from jdl.darknet._names import read_names
from jdl.darknet._network import Network
from jdl.darknet._section import Section, Site, Weight
from jdl.darknet._summary import CfgSummary, summarize  # noqa: F401 - a type for jdl.cli
from jdl.darknet._weights import save_weights

__all__ = ["Network", "Section", "Site", "Weight", "load", "read_names", "save_cfg", "save_weights", "summarize"]
