"""Generated scenes, on which the model named "demo" was trained: data to try jdl on with no download.

`NAMES` holds their classes.
"""

from jdl.demo._scenes import NAMES, scene
from jdl.demo._writing import write_scenes

__all__ = ["NAMES", "scene", "write_scenes"]
