"""From a model and a data set to a trained model."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
from flax import nnx
from PIL import Image

from jdl._base.detector import info_of, require_spec
from jdl._base.errors import JdlError, counted, to_stderr, warn
from jdl._base.files import PathLike
from jdl._base.migrations import Json
from jdl._modules.model import Model
from jdl._modules.trainable import trainable
from jdl.data import Dataset, batches, draw_batch
from jdl.evaluation import Evaluation
from jdl.training._checkpoints import read_checkpoint
from jdl.training._engine import Engine
from jdl.training._folder import Folder
from jdl.training._hosts import Hosts
from jdl.training._inputs import Inputs, Sets
from jdl.training._loop import Loop
from jdl.training._old_checkpoints import inputs_of
from jdl.training._recipes import Recipe, recipe_for
from jdl.training._record import Progress, RunRecord, identity_of
from jdl.training._refitting import M, fitted, has_new_head, kept_classes, silent, task_of_model
from jdl.training._settings import Settings, with_changes
from jdl.training._splits import Data, Sources, training_and_validation

_PREVIEWED = 16  # images


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What `train` returns.

    Attributes:
        model: the one that validated best, which may be the starting one. It is in eval mode, with
            `class_names` for its detections.
        names: of its classes. An SSD numbers them from 1.
        map50: its validation mAP@0.5, by Darknet's protocol with the task's overlap: of boxes, of masks, or OKS.
        start_map50: that of the starting model, or None if its head or all the classes are new. `map50` is never lower.
        steps: the updates that were made.
        history: the rows of metrics.json.
        evaluation: its scores on the validation images, as `jdl.evaluate` gives them.

    Example:
        >>> scenes = jdl.data.Dataset([jdl.demo.scene(seed) for seed in range(4)], jdl.demo.NAMES)
        >>> result = jdl.train(jdl.load("demo"), scenes, tmp_path, steps=1, batch_size=1, devices=1, log=None)
        >>> result.map50 >= result.start_map50 > 0.3, result.model.class_names
        (True, ('circle', 'square', 'triangle'))
    """

    model: Model = dataclasses.field(repr=False)
    names: Sequence[str]
    map50: float
    start_map50: float | None = None
    steps: int
    history: list[Json] = dataclasses.field(repr=False)
    evaluation: Evaluation = dataclasses.field(repr=False)


def train(
    model: nnx.Module,
    data: Data,
    out: PathLike,
    *,
    validation: Data | None = None,
    names: Sequence[str] | None = None,
    skip_bad: bool = False,
    skip_unknown: bool = False,
    stretch_contrast: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    log: Callable[[str], None] | None = to_stderr,
    callback: Callable[[Progress], object] | None = None,
    on_step: Callable[[int, float, float], None] | None = None,
    **settings: Any,
) -> Result:
    """Trains a copy of a detector, with its heads fitted to the data set's classes, on all of JAX's devices.

    For several hosts, call `jax.distributed.initialize` and then this on each.

    Args:
        model: a detector that `jdl.load` returned, or any NNX module whose `detector_spec` has a `loss`.
        data: a `Dataset`, or a path as in `jdl.data.load`, of which the split "train" is read. With `names`, also
            a lazy source such as Grain's or PyTorch's, whose items `jdl.data.Dataset` describes. It is not read whole.
        out: a folder for best.cfg and best.weights (or best.safetensors and best.onnx), names.txt, metrics,
            checkpoints, and the report that `jdl.evaluate` draws.
        validation: by default the split "val" of `data`, or else a tenth of the training images, held out.
        names: the classes in order, in place of the data set's own.
        skip_bad: leave out the images that have a fault, with a warning, instead of raising.
        skip_unknown: leave out the objects of classes that are not trained, with a warning, and keep their images.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.
            The trained model keeps this in its `detector_spec`.
        resume: go on from the checkpoint in `out`, if there is one. The images and their labels must be
            those that the run began with, but with `skip_bad` some may have been damaged or lost.
        overwrite: replace a run in `out`.
        log: takes each line of progress; None shows none.
        callback: gets a `jdl.training.Progress` after each update and its validation, on every host. If it returns
            True, the run validates, saves and returns as at its end, and can be resumed.
        on_step: gets only the update's number, the share of the run that is done, and the total loss.
        settings: the fields of `jdl.training.Settings`, such as `minutes`.

    Raises:
        JdlError: for bad input, a full disk, or a loss that is not finite.
        KeyboardInterrupt: after Ctrl-C or SIGTERM, once a checkpoint has been written.

    Example:
        >>> example = jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.1, 0.2, 0.5, 0.9]], [0])
        >>> cats, cfg = jdl.data.Dataset([example] * 10, ["cat"]), tmp_path / "tiny.cfg"
        >>> _ = cfg.write_text("[net]\\nwidth=4\\nheight=3\\nchannels=3\\n[conv]\\nfilters=25\\n[yolo]")
        >>> jdl.train(jdl.darknet.load(cfg), cats, tmp_path / "run", steps=1, devices=1).model.classes
        1
    """
    began = time.monotonic()
    chosen = with_changes(Settings(), settings, "setting")
    if resume and overwrite:
        raise JdlError("train: choose either resume or overwrite")
    hosts = Hosts(chosen.devices)
    if chosen.bfloat16 and jax.default_backend() == "cpu":
        warn("train", "on a CPU, bfloat16 is slower than float32, which the kernels compute in")
    folder = Folder(Path(out))
    say = log if log and hosts.index == 0 else silent
    hosts.on_first(lambda: folder.check(None, resume, overwrite))
    earlier = _earlier_inputs(folder, hosts) if resume else None
    sources = Sources(data, validation, names, skip_bad, skip_unknown, stretch_contrast)
    model, sets, known, recipe = _prepare(model, sources, chosen, len(hosts.devices), say, earlier)
    inputs = (earlier.continued if earlier else Inputs.of)(sets, trainable(model).anchors())
    record = RunRecord(identity_of(model, sets.training, recipe, chosen))
    engine = Engine(model, recipe, chosen, hosts)
    facts = str((record.identity, inputs))
    if hosts.highest(hosts.share(facts) != facts)[0]:
        raise JdlError("train: the hosts were given different data, models or settings")
    loop = Loop(engine, recipe, chosen, hosts, folder, sets.validation, known, inputs, record, began, say)

    def notify(progress: Progress) -> object:
        if on_step:
            on_step(progress.step, progress.share, sum(progress.loss.values()))
        return callback(progress) if callback else None

    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(folder.claimed()))
        hosts.on_first(lambda: folder.check(sets.training.names, resume, overwrite))
        if overwrite:
            hosts.on_first(folder.clear)
        if not (resume and loop.resume()) and any(known):
            loop.score_start()
        hosts.on_first(lambda: folder.write_start(sets.training.names, _drawn(model, sets.training, recipe, chosen)))
        say(_plan(recipe, chosen, hosts))
        parts = batches(
            sets.training,
            require_spec("train", model),
            recipe.batch_size // recipe.accumulate,
            augmentation=recipe.augmentation,
            seed=chosen.seed,
            start=loop.record.step * recipe.accumulate,
            shard=(hosts.index, hosts.count),
        )
        loop.run(stack.enter_context(contextlib.closing(parts)), notify)
        loop.write_onnx()
        report = loop.best_report()
        hosts.on_first(lambda: folder.write_report(report))

    record = loop.record
    if chosen.minutes and record.setup_seconds > 30 * chosen.minutes:
        warn("train", f"setting up and compiling took {record.setup_seconds:.0f} s, over half of the time; allow more")
    return Result(
        model=cast(Model, loop.best_model()),
        names=sets.training.names,
        map50=record.best_map50 or 0.0,
        start_map50=record.start_map50,
        steps=record.step,
        history=record.history,
        evaluation=report.evaluation,
    )


def preview(
    model: nnx.Module,
    data: Data,
    *,
    names: Sequence[str] | None = None,
    skip_bad: bool = False,
    skip_unknown: bool = False,
    stretch_contrast: bool = False,
    log: Callable[[str], None] | None = None,
    **settings: Any,
) -> Image.Image:
    """Checks the data and draws 16 images, augmented as `train` would with these arguments.

    Args:
        model: the detector to train.
        data: a `Dataset`, or a path that `jdl.data.load` reads.
        names: the classes in order, in place of the data set's own.
        skip_bad: leave out the images that have a fault, with a warning, instead of raising.
        skip_unknown: leave out the objects of classes that are not trained, with a warning, and keep their images.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.
        log: takes the lines that say what was found.
        settings: the fields of `jdl.training.Settings`.

    Example:
        >>> example = jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.1, 0.2, 0.5, 0.9]], [0])
        >>> jdl.training.preview(jdl.load("demo"), jdl.data.Dataset([example] * 10, ["cat"])).size
        (1036, 780)
    """
    chosen = with_changes(Settings(), settings, "setting")
    sources = Sources(data, None, names, skip_bad, skip_unknown, stretch_contrast)
    model, (training, *_), _, recipe = _prepare(model, sources, chosen, 1, log or silent, None)
    return _drawn(model, training, recipe, chosen)


def _earlier_inputs(folder: Folder, hosts: Hosts) -> Inputs | None:
    """Reads which data the run began with, on the first host, and tells the others."""
    found = hosts.on_first(lambda: read_checkpoint(folder.checkpoints))
    record = json.loads(hosts.share(json.dumps(found and found.record)))
    return inputs_of(record) if record else None


def _prepare(
    model: M, sources: Sources, settings: Settings, devices: int, log: Callable[[str], None], earlier: Inputs | None
) -> tuple[M, Sets, list[bool], Recipe]:
    """Loads the data and refits the model. The list says of each class whether the model can find it already."""
    log("Checking the data")
    spec = info_of(model).spec
    stretches = sources.stretch_contrast or bool(spec and spec.stretch_contrast)
    sources = sources._replace(stretch_contrast=stretches, task=settings.task, model_task=task_of_model(model))
    sets = training_and_validation(sources, log, earlier)
    kept = kept_classes(model, sets.training.names, sets.listed, log)
    result = fitted(model, sets.training, settings, log, earlier.anchors if earlier else None, kept)
    if is_new := has_new_head(model, result):
        log(f"The model has a new head for --task {sets.training.task}, so all of it trains at the full rate")
    known = [index is not None and not is_new for index in kept]
    return result, sets, known, recipe_for(result, settings, sets.training, devices, log)


def _drawn(model: nnx.Module, dataset: Dataset, recipe: Recipe, settings: Settings) -> Image.Image:
    spec = require_spec("train", model)
    stream = batches(dataset, spec, _PREVIEWED, augmentation=recipe.augmentation, seed=settings.seed)
    with contextlib.closing(stream):
        return draw_batch(next(stream), dataset.names, spec)


def _plan(recipe: Recipe, settings: Settings, hosts: Hosts) -> str:
    lengths = [recipe.steps and counted(recipe.steps, "step"), settings.minutes and f"{settings.minutes:g} min"]
    devices = counted(len(hosts.devices), f"{jax.default_backend().upper()} device")
    where = devices if hosts.count == 1 else f"{devices} in {hosts.count} processes"
    length = " or ".join(str(each) for each in lengths if each)
    return f"Compiling, then training for {length} in batches of {recipe.batch_size} on {where}"
