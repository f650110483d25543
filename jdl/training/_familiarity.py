"""How much of its task a model knows already, which says how gently it must be trained.

Familiarity is 0 if the classes or the images are new, and 1 if nothing is. The starting model's scores give the first
estimate. They cannot tell hard images from strange ones, so each later validation corrects it.
"""

from collections.abc import Sequence
from typing import NamedTuple

_FAMILIAR_MAP = 0.05  # A model that scores less on the classes that it knows has not seen such images.
_NEW_GAIN = 0.05  # A model whose mAP rises by this much had a new task.
_FORGETTING = 0.98  # the share of the known classes' starting mAP below which they are being forgotten
_STEP = 0.25  # the most that one validation changes the familiarity, since a small one is noisy
_MOST_CAUTIOUS = 1.5  # times the first estimate
_HARMED = 0.95  # the share of the starting mAP below which a run goes back to its best weights


class Knowledge(NamedTuple):
    """Each field has an entry for every class."""

    known: Sequence[bool]  # the model has kept its filters
    objects: Sequence[int]  # in the validation set
    start: Sequence[float]  # the starting model's AP

    def familiarity(self) -> float:
        return sum(self.known) / len(self.known) * min(self._known_map(self.start) / _FAMILIAR_MAP, 1)

    def corrected(self, familiarity: float, ap50: Sequence[float], rise: float) -> float:
        """Returns the familiarity after a validation with these APs. `rise` is its mAP less the best one before it."""
        if self._known_map(ap50) < _FORGETTING * self._known_map(self.start):
            return min(familiarity + _STEP, _MOST_CAUTIOUS * self.familiarity())
        scored = sum(map(bool, self.objects)) / len(self.objects)  # the mAP counts the other classes as 0
        return max(familiarity - min(max(rise, 0) / scored / _NEW_GAIN, _STEP), 0)

    def is_harmed(self, ap50: Sequence[float]) -> bool:
        """Whether a model that knew most of its task is now clearly worse at it."""
        return self.familiarity() >= 0.5 and sum(ap50) < _HARMED * sum(self.start)

    def _known_map(self, ap50: Sequence[float]) -> float:
        values = [ap for ap, objects, known in zip(ap50, self.objects, self.known, strict=True) if objects and known]
        return sum(values) / max(len(values), 1)
