"""From a model's name to its files."""

from pathlib import Path

from jdl._base.cache import cache_folder
from jdl._base.errors import JdlError, suggestion
from jdl.models.catalogue import NAMES, PUBLISHED

DEMO = Path(__file__).parents[1] / "demo"


def fetch(name: str) -> tuple[Path, ...]:
    """Returns the paths of a model's cfg, weights and class names, after downloading any that are not in the cache.

    A model in ONNX has that one file in place of the first two. Every file is checked against its SHA-256 each time.
    The cache is `$JDL_CACHE`, or else the platform's, which on Linux is `~/.cache/jdl`.

    Args:
        name: "yolo-fastest-1.1", "yolov2", "yolov3", "yolov3-tiny", "yolov4", "yolov4-tiny", "yolov7-tiny" or
            "yolox-nano", all trained on COCO; or "demo", which comes with jdl and finds the shapes in
            `jdl.demo.scene`.

    Example:
        >>> [path.name for path in jdl.fetch("demo")]
        ['demo.cfg', 'demo.weights', 'demo.names']
    """
    if name not in NAMES:
        raise JdlError(f"no model is named {name!r}; {suggestion(str(name), NAMES)}")
    if name == "demo":
        return DEMO / "demo.cfg", DEMO / "demo.weights", DEMO / "demo.names"
    from jdl.models._downloading import cached

    return tuple(cached(remote, cache_folder() / "models") for remote in PUBLISHED[name])
