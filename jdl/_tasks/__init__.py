"""What a detector finds: boxes, or boxes with masks, keypoints or an angle. Each task is one file."""

from jdl._base.skeleton import Skeleton
from jdl._tasks.keypoints import Pose
from jdl._tasks.masks import Segmentation
from jdl._tasks.rotated import RotatedBoxes
from jdl._tasks.task import Instances as Instances
from jdl._tasks.task import Task
from jdl._tasks.task import no_shapes as no_shapes

ALL: dict[str, Task] = {task.name: task for task in (Task(), Segmentation(), Pose(), RotatedBoxes())}


def task_named(name: str, skeleton: Skeleton | None = None) -> Task:
    return Pose(skeleton) if name == Pose.name else ALL[name]
