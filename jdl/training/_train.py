"""From a model and a data set to a trained model."""

import contextlib
import dataclasses
import functools
import json
import sys
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import jax
from PIL import Image

from jdl._base.detector import Detector, info_of
from jdl._base.errors import JdlError, JdlWarning, counted, warn
from jdl._base.files import PathLike
from jdl._modules.trainable import trainable
from jdl.data import Batch, Dataset, batches, draw_batch
from jdl.evaluation import Evaluation
from jdl.training._checkpoints import read_checkpoint
from jdl.training._engine import Engine
from jdl.training._folder import Folder
from jdl.training._hosts import Hosts
from jdl.training._inputs import Inputs, Sets
from jdl.training._loop import Loop
from jdl.training._old_checkpoints import inputs_of
from jdl.training._recipes import Recipe, recipe_for
from jdl.training._record import RunRecord, identity_of
from jdl.training._refitting import fitted, kept_classes
from jdl.training._settings import Settings, with_changes
from jdl.training._splits import Sources, training_and_validation

_PREVIEWED = 16  # images


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What `train` returns.

    Attributes:
        model: the one that validated best, which may be the starting one. It is in eval mode, with
            `class_names` for its detections.
        names: of its classes. An SSD numbers them from 1.
        map50: its validation mAP@0.5, by Darknet's protocol.
        start_map50: that of the starting model, or None if all the classes are new to it. `map50` is never lower.
        steps: the updates that were made.
        history: the rows of metrics.json.
        evaluation: its scores on the validation images, as `jdl.evaluate` gives them.

    Example:
        >>> scenes = jdl.data.Dataset([jdl.demo.scene(seed) for seed in range(4)], jdl.demo.NAMES)
        >>> result = jdl.train(jdl.load("demo"), scenes, tmp_path, steps=1, batch_size=1, devices=1, log=None)
        >>> result.map50 >= result.start_map50 > 0.3, result.model.class_names
        (True, ('circle', 'square', 'triangle'))
    """

    model: Any = dataclasses.field(repr=False)
    names: Sequence[str]
    map50: float
    start_map50: float | None = None
    steps: int
    history: list[dict[str, Any]] = dataclasses.field(repr=False)
    evaluation: Evaluation = dataclasses.field(repr=False)


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _silent(line: str) -> None:
    pass


def train(
    model: Callable[..., Any],
    data: PathLike | Dataset,
    out: PathLike,
    *,
    validation: PathLike | Dataset | None = None,
    names: Sequence[str] | None = None,
    skip_bad: bool = False,
    skip_unknown: bool = False,
    stretch_contrast: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    log: Callable[[str], None] | None = _to_stderr,
    on_step: Callable[[int, float, float], None] | None = None,
    **settings: Any,
) -> Result:
    """Trains a copy of a detector, with its heads fitted to the data set's classes, on all of JAX's devices.

    For several hosts, call `jax.distributed.initialize` and then this on each. It needs the `train` extra.

    Args:
        model: a detector that `jdl.load` returned, or any NNX module whose `detector_spec` has a `loss`.
        data: a `Dataset`, or a path as in `jdl.data.load`, of which the split "train" is read.
        out: a folder for best.cfg and best.weights (or best.safetensors), names.txt, metrics, checkpoints, and
            the report that `jdl.evaluate` draws.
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
        on_step: is called after each update with its number, the share of the run that is done, and the loss.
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
    say = log if log and hosts.index == 0 else _silent
    hosts.on_first(lambda: folder.check(None, resume, overwrite))
    earlier = _earlier_inputs(folder, hosts) if resume else None
    sources = Sources(data, validation, names, skip_bad, skip_unknown, stretch_contrast)
    model, sets, known, recipe = _prepare(model, sources, chosen, len(hosts.devices), say, earlier)
    inputs = (earlier.continued if earlier else Inputs.of)(sets, trainable(model).anchors())
    record = RunRecord(identity_of(model, sets.training.names, recipe, chosen))
    engine = Engine(model, recipe, chosen, hosts)
    facts = str((record.identity, inputs))
    if hosts.highest(hosts.share(facts) != facts)[0]:
        raise JdlError("train: the hosts were given different data, models or settings")
    loop = Loop(engine, recipe, chosen, hosts, folder, sets.validation, known, inputs, record, began, say)
    stream = functools.partial(_stream, model, sets.training, recipe, chosen)

    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(folder.claimed()))
        hosts.on_first(lambda: folder.check(sets.training.names, resume, overwrite))
        if overwrite:
            hosts.on_first(folder.clear)
        if not (resume and loop.resume()) and any(known):
            loop.score_start()
        hosts.on_first(
            lambda: folder.write_start(sets.training.names, draw_batch(next(stream(_PREVIEWED)), sets.training.names))
        )
        say(_plan(recipe, chosen, hosts))
        start = loop.record.step * recipe.accumulate
        shard = (hosts.index, hosts.count)
        parts = stream(recipe.batch_size // recipe.accumulate, start=start, shard=shard)
        loop.run(stack.enter_context(contextlib.closing(parts)), on_step)
        report = loop.best_report()
        hosts.on_first(lambda: folder.write_report(report))

    record = loop.record
    if chosen.minutes and record.setup_seconds > 30 * chosen.minutes:
        message = f"setting up and compiling took {record.setup_seconds:.0f} s, over half of the time; allow more"
        warnings.warn(message, JdlWarning, stacklevel=2)
    return Result(
        model=loop.best_model(),
        names=sets.training.names,
        map50=record.best_map50 or 0.0,
        start_map50=record.start_map50,
        steps=record.step,
        history=record.history,
        evaluation=report.evaluation,
    )


def preview(
    model: Callable[..., Any],
    data: PathLike | Dataset,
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
    model, (training, *_), _, recipe = _prepare(model, sources, chosen, 1, log or _silent, None)
    return draw_batch(next(_stream(model, training, recipe, chosen, _PREVIEWED)), training.names)


def _earlier_inputs(folder: Folder, hosts: Hosts) -> Inputs | None:
    """Reads which data the run began with, on the first host, and tells the others."""
    found = hosts.on_first(lambda: read_checkpoint(folder.checkpoints))
    record = json.loads(hosts.share(json.dumps(found and found.record)))
    return inputs_of(record) if record else None


def _prepare(
    model: Callable[..., Any],
    sources: Sources,
    settings: Settings,
    devices: int,
    log: Callable[[str], None],
    earlier: Inputs | None,
) -> tuple[Detector, Sets, list[bool], Recipe]:
    log("Checking the data")
    if (spec := info_of(model).spec) and spec.stretch_contrast:
        sources = dataclasses.replace(sources, stretch_contrast=True)
    sets = training_and_validation(sources, log, earlier)
    kept = kept_classes(model, sets.training.names, sets.listed, log)
    model = fitted(model, sets.training, settings, log, earlier.anchors if earlier else None, kept)
    known = [index is not None for index in kept]
    return model, sets, known, recipe_for(model, settings, len(sets.training), devices)


def _stream(
    model: Detector, dataset: Dataset, recipe: Recipe, settings: Settings, size: int, **options: Any
) -> Generator[Batch, None, None]:
    spec = model.detector_spec
    options = options | {"augmentation": recipe.augmentation, "seed": settings.seed}
    return batches(dataset, spec.input_shape, size, letterbox=spec.letterbox, pad_value=spec.pad_value, **options)


def _plan(recipe: Recipe, settings: Settings, hosts: Hosts) -> str:
    lengths = [recipe.steps and counted(recipe.steps, "step"), settings.minutes and f"{settings.minutes:g} min"]
    devices = counted(len(hosts.devices), f"{jax.default_backend().upper()} device")
    where = devices if hosts.count == 1 else f"{devices} in {hosts.count} processes"
    length = " or ".join(str(each) for each in lengths if each)
    return f"Compiling, then training for {length} in batches of {recipe.batch_size} on {where}"
