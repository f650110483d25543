"""Generated scenes, on which the model named "demo" was trained: data to try jdl on with no download.

`NAMES` holds their classes, and `SKELETON` describes their keypoints.
"""

from jdl.demo._scenes import NAMES, SKELETON, scene
from jdl.demo._writing import write_scenes

__all__ = ["NAMES", "SKELETON", "scene", "write_scenes"]
