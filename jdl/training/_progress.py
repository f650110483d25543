"""What a run tells its callback."""

import dataclasses
from collections.abc import Callable

from jdl.evaluation import Evaluation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progress:
    """What the `callback` of `train` gets after each update. If the callback returns True, the run stops.

    Attributes:
        step: the number of the update, from 1.
        share: how much of the run is done, from 0 to 1.
        seconds: the time since the run began.
        loss: each term of the loss, on this update's batch.
        rate: this update's learning rate, or None with an optimiser of your own.
        evaluation: the validation scores, if the model was validated after this update, or else None.
        best_map50: the best validation mAP@0.5 so far, the starting model's included, or None.
        best_step: the update that reached it.

    Example:
        >>> def no_gain_in_500_steps(progress: jdl.training.Progress) -> bool:
        ...     return progress.evaluation is not None and progress.step - progress.best_step >= 500
    """

    step: int
    share: float
    seconds: float
    loss: dict[str, float]
    rate: float | None
    evaluation: Evaluation | None
    best_map50: float | None
    best_step: int


Callback = Callable[[Progress], object]
