"""The loop of a run: update, validate, save."""

import contextlib
import dataclasses
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from flax import nnx

from jdl._base.errors import DataError, JdlError, NotFiniteError
from jdl._modules.trainable import trainable
from jdl.data import Batch, Dataset, task_of
from jdl.evaluation import Evaluation, Report, finder, from_rows, judged, protocol, report_on, to_rows
from jdl.inference import Predictor, for_inference
from jdl.models.best_onnx import write_best_onnx
from jdl.training._checkpoints import read_checkpoint, write_checkpoint
from jdl.training._engine import Engine, State, WeightVectors
from jdl.training._familiarity import Knowledge
from jdl.training._folder import Folder
from jdl.training._hosts import Hosts
from jdl.training._inputs import Inputs
from jdl.training._recipes import Pace, Recipe
from jdl.training._record import Progress, RunRecord
from jdl.training._settings import Settings

CHECKPOINT_SECONDS = 60
_ROWS = 200  # of the history


@dataclasses.dataclass
class Loop:
    engine: Engine
    recipe: Recipe
    settings: Settings
    hosts: Hosts
    folder: Folder
    validation: Dataset
    known: Sequence[bool]  # for each class, whether the model has kept its filters
    inputs: Inputs
    record: RunRecord
    began: float  # by time.monotonic
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self._state: State = self.engine.initial_state()
        self._best: WeightVectors = self._state.weights
        self._best_report: Report | None = None
        self._stop_asked = False
        self._saved_at = 0.0

    def resume(self) -> bool:
        """Loads the checkpoint. Returns whether there was one."""
        arrays = self._state, self._best

        def read() -> str:
            nonlocal arrays
            if (found := read_checkpoint(self.folder.checkpoints)) is None:
                return ""
            RunRecord(**found.record["run"]).require_same(self.record.identity, self.folder.path)
            arrays = found.filled(arrays)
            return json.dumps(found.record["run"])

        if text := self.hosts.share(self.hosts.on_first(read) or ""):
            self.record = RunRecord(**json.loads(text))
            self._state, self._best = self.hosts.share_arrays(arrays)
            self.began -= self.record.seconds
            self.log(f"Resuming after step {self.record.step:,}")
            self.hosts.on_first(self._write_results)  # the checkpoint is written first, so they may be behind it
        return bool(text)

    def score_start(self) -> None:
        """Validates the starting model, which is then the one to beat."""
        record = self.record
        self._best_report, _ = self._score(self._best)
        record.start_map50 = record.best_map50 = self._best_report.evaluation.map50
        record.start_ap50 = list(self._best_report.evaluation.ap50)
        record.familiarity = self._knowledge(self._best_report.evaluation).familiarity()
        self.log(f"The starting model has a validation mAP@0.5 of {record.start_map50:.3f}")

    def _knowledge(self, scores: Evaluation) -> Knowledge:
        return Knowledge(self.known, scores.objects, self.record.start_ap50 or ())

    def best_model(self) -> nnx.Module:
        return self.engine.model_with(self._best, self._state)

    def best_report(self) -> Report:
        """A checkpoint holds no report, so after resuming the best weights may have to be scored again."""
        return self._best_report or self._score(self._best)[0]

    def write_onnx(self) -> None:
        """The file is checked in ONNX Runtime, which is too slow for every checkpoint."""
        if self.record.best_map50 is not None:
            self.hosts.on_first(lambda: write_best_onnx(self.best_model(), self.folder.path / "best.onnx"))

    def run(self, stream: Iterator[Batch], callback: Callable[[Progress], object]) -> None:
        try:
            self._run(stream, callback)
        except DataError as error:  # an image has been damaged since it was checked
            self._save()
            self.write_onnx()
            error.add_note(
                f"The run is saved after step {self.record.step:,}. Put the image back and go on with --resume, "
                "or go on without it with --resume --skip-bad."
            )
            raise

    def _run(self, stream: Iterator[Batch], callback: Callable[[Progress], object]) -> None:
        record = self.record
        length = [self.recipe.steps, self.settings.minutes]
        if record.finished == length or (record.best_map50 is not None and record.step >= (length[0] or math.inf)):
            if "map50" not in record.history[-1]:  # it stopped in its last validation
                self._validate(1.0)
            return
        self._state = self.hosts.replicate(self._state)
        self.hosts.on_first(self.folder.remove_final_files)
        record.finished = None
        first_step = record.step + 1
        self._saved_at = record.seconds
        share = self._share(record.step)
        with self._catching_signals():
            while record.finished is None:
                rate = self.recipe.rate(record.step + 1, max(share, self._share(record.step + 1)))
                pace = self.recipe.pace(record.familiarity)
                parts = self.hosts.on_each(lambda: [next(stream) for _ in range(self.recipe.accumulate)])
                terms = self._update(parts, rate, pace)
                before = record.seconds
                interrupted = self._read_clock()
                if record.step == first_step:
                    record.setup_seconds += record.seconds - before
                earlier = share
                share = max(share, self._share(record.step))
                record.finished = length if share >= 1 else None
                validate = share >= 1 or self._validation_is_due(share)
                shown_rate = rate * pace.trained if self.settings.optimizer is None else None
                if validate or int(share * _ROWS) > int(earlier * _ROWS):
                    record.log(shown_rate)
                evaluation = self._validate(share) if validate else None
                if not validate and (interrupted or record.seconds - self._saved_at > CHECKPOINT_SECONDS):
                    self._save()
                best = record.best_map50, record.best_step
                answer = callback(Progress(record.step, share, record.seconds, terms, shown_rate, evaluation, *best))
                if interrupted and share < 1:
                    self.write_onnx()
                    self.log(f"Stopped after step {record.step:,}, and saved. Go on with --resume")
                    raise KeyboardInterrupt
                # A number is no answer, since a callback may return whatever its logger does.
                if self.hosts.highest(isinstance(answer, bool | np.bool_) and bool(answer))[0] and share < 1:
                    if not validate:
                        record.log(shown_rate)
                        self._validate(share)
                    self.log(f"The callback stopped the run after step {record.step:,}")
                    return

    def _update(self, parts: list[Batch], rate: float, pace: Pace) -> dict[str, float]:
        state, terms, finite = self.engine.step(self._state, parts, self.record.step + 1, rate, pace)
        if not finite:
            self._save()
            self.write_onnx()
            bad = [f"the {name} loss is {value}" for name, value in terms.items() if not math.isfinite(value)]
            largest = float(np.abs(jax.device_get(self._state.weights.parameters)).max())
            rate_text = (
                f"the learning rate is {rate * pace.trained:.3g} and " if self.settings.optimizer is None else ""
            )
            raise JdlError(
                f"training diverged at step {self.record.step + 1:,}: {', '.join(bad) or 'the update is not finite'}; "
                f"{rate_text}the largest weight is {largest:.3g}. The state before that step is kept in "
                f"{self.folder.path}. Start again with a lower learning rate"
            )
        self._state = state
        self.record.add(terms)
        return terms

    def _read_clock(self) -> bool:
        """Brings all hosts to the same elapsed time. Returns whether any was asked to stop."""
        self.record.seconds, stop = self.hosts.highest(time.monotonic() - self.began, self._stop_asked)
        return bool(stop)

    def _share(self, steps: int) -> float:
        """How much of the run is done. Time is kept back for the last validation."""
        record = self.record
        by_time = 0.0
        if self.settings.minutes:
            room = 60 * self.settings.minutes - record.setup_seconds - record.validation_seconds
            by_time = (record.seconds - record.setup_seconds) / room if room > 0 else 1.0
        return min(max(by_time, steps / self.recipe.steps if self.recipe.steps else 0.0), 1.0)

    def _validation_is_due(self, share: float) -> bool:
        count = self.settings.validations
        record = self.record
        record.validated_at = min(record.validated_at, share)  # a finished run may have been made longer
        # Under a time limit, slow validation must not crowd out the training.
        since = 60 * (self.settings.minutes or math.inf) * (share - record.validated_at + 1e-9)
        return (
            int(share * count + 1e-9) > int(record.validated_at * count + 1e-9)
            and since > 10 * record.validation_seconds
        )

    def _validate(self, share: float) -> Evaluation:
        record = self.record
        start = self.record.seconds
        report, failed = self._score(self._state.average)
        result = report.evaluation
        record.history[-1] |= {"map50": result.map50, "ap50": list(result.ap50)}
        # A tie goes to the later weights, since the mAP@0.5 may reach 1 while the boxes still improve.
        improved = record.best_map50 is None or (result.map50 >= record.best_map50 and not failed)
        goes_back = False
        if record.start_ap50 and self.recipe.follows_validation:
            knowledge = self._knowledge(result)
            rise = result.map50 - (record.best_map50 or 0)
            record.familiarity = knowledge.corrected(record.familiarity, result.ap50, rise)
            goes_back = share < 1 and knowledge.is_harmed(result.ap50)
        if goes_back:
            best = self.hosts.replicate(jax.device_get(self._best))
            self._state = self._state._replace(weights=best, average=best)
        if improved:
            record.best_map50 = result.map50
            record.best_step = record.step
            self._best = self._state.average
            self._best_report = report
        record.validated_at = share
        self._read_clock()
        record.validation_seconds = record.seconds - start
        self._save()
        score = "0 (the network's output overflowed)" if failed else f"{result.map50:.3f}"
        ending = "  best" * improved + f"  back to the weights of step {record.best_step:,}" * goes_back
        self.log(
            f"{share:4.0%}  {int(record.seconds) // 60:3}:{int(record.seconds) % 60:02}  step {record.step:<7,} "
            f"loss {sum(record.history[-1]['loss'].values()):<8.4g} validation mAP@0.5 {score}{ending}"
        )
        return result

    def _score(self, weights: WeightVectors) -> tuple[Report, bool]:
        """Returns the validation report on every host, and whether it is empty because the output overflowed."""
        predictor = for_inference(self.engine.model_with(weights, self._state))
        dataset, task = self.validation, self.validation.task

        def own_rows(predictor: Predictor | None) -> np.ndarray | None:
            try:
                return to_rows(list(judged(predictor, dataset, range(len(dataset))[own], task)))
            except NotFiniteError:  # Early on, running statistics can lag so far that a box's size overflows.
                return None

        own = slice(self.hosts.index, None, self.hosts.count)
        rows = self.hosts.on_each(lambda: own_rows(predictor))
        if failed := bool(self.hosts.highest(rows is None)[0]):
            rows = self.hosts.on_each(lambda: own_rows(None))
        assert rows is not None
        find = None if failed else finder(predictor, dataset, task)
        return report_on(dataset, from_rows(self.hosts.join(rows)), find, task), failed

    def _save(self) -> None:
        def write() -> None:
            arrays = jax.device_get((self._state, self._best))
            write_checkpoint(self.folder.checkpoints, arrays, {"run": vars(self.record), "inputs": vars(self.inputs)})
            self._write_results()

        self.hosts.on_first(write)
        self._saved_at = self.record.seconds

    def _write_results(self) -> None:
        record = self.record
        batch_size = self.recipe.batch_size
        if record.best_map50 is not None:
            trainable(self.best_model()).write(self.folder.path, "best", record.best_step * batch_size)
        last = trainable(self.engine.model_with(self._state.average, self._state))
        last.write(self.folder.path, "last", record.step * batch_size)
        facts = last.facts() | {"task": self.validation.task, "start_map50": record.start_map50}
        scoring = protocol(task_of(self.validation, self.validation.task))
        self.folder.write_metrics(record.history, self.validation.names, scoring, facts)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM lets the step finish and be saved. A second acts as it always does."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {kind: signal.getsignal(kind) for kind in (signal.SIGINT, signal.SIGTERM) if is_main}
        before = {kind: handler for kind, handler in before.items() if handler not in (None, signal.SIG_IGN)}

        def put_back() -> None:
            for kind, handler in before.items():
                signal.signal(kind, handler)

        def ask_to_stop(*_: object) -> None:
            self._stop_asked = True
            put_back()

        for kind in before:
            signal.signal(kind, ask_to_stop)
        try:
            yield
        finally:
            put_back()
