"""jdl train"""

import contextlib
import functools
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

import jdl
from jdl._base.choices import TASKS
from jdl._base.errors import counted
from jdl._base.files import make_folder
from jdl._imported.options import UserConvention
from jdl.cli import _compile_cache, _images
from jdl.cli._allocator import keep_freed_memory
from jdl.cli._eval import as_text
from jdl.cli._models import MODEL_HELP, GivenModel, model_and
from jdl.cli._options import dialect_option, height_and_width, skip_bad_option, stretch_contrast_option
from jdl.cli._terminal import errors, printable, say
from jdl.models.sources import ModelFiles, holds_weights

_MODEL_SUFFIXES = (".cfg", ".weights", ".safetensors", ".onnx")
_COUNT = click.IntRange(1)
_AMOUNT = click.FloatRange(0, min_open=True)


def _changes(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    try:
        return {key.strip(): float(value) for key, value in (text.split("=") for text in texts)}
    except ValueError:
        raise click.BadParameter("write KEY=NUMBER, as in flip_vertical=1") from None


def _frozen(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> object:
    choices = [int(text) if re.fullmatch(r"[+-]?[0-9]{1,9}", text) else text for text in texts]
    return choices[0] if len(choices) == 1 else choices or None


@click.command(epilog=MODEL_HELP)
@model_and("DATA", needs_weights=False)
@click.option("--weights", metavar="FILE", help="The same as WEIGHTS.")
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The run's folder.")
@click.option(
    "--task",
    type=click.Choice(TASKS),
    help="Find boxes, masks, keypoints or rotated boxes; by default what the model does. A new task gets a new head.",
)
@click.option("--minutes", type=_AMOUNT, metavar="M", help="Fit the schedule to this time.")
@click.option("--steps", type=_COUNT, metavar="N", help="Fit the schedule to this many updates.")
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in DIR.")
@click.option("--overwrite", is_flag=True, help="Replace the run in DIR.")
@click.option("--preview", is_flag=True, help="Only check the data and draw DIR/batches.jpg.")
@click.option("--val", "validation", metavar="DATA", help="Validation data. By default DATA's val split, or a tenth.")
@click.option("--names", metavar="FILE", help="The classes in order, in place of the data set's own.")
@click.option("--model-names", metavar="FILE", help="The classes of a model whose files do not name them.")
@click.option(
    "--recipe",
    type=click.Choice(["finetune", "darknet"]),
    default="finetune",
    help="finetune suits small data sets. darknet follows the cfg's loss, SGD and schedule.",
)
@click.option("--batch-size", type=_COUNT, metavar="N", help="Images in each update, over all devices.")
@click.option("--accumulate", type=_COUNT, metavar="N", help="Work through each batch in N parts.")
@click.option("--learning-rate", type=_AMOUNT, metavar="RATE", help="Peak learning rate.")
@click.option(
    "--ema-decay",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="D",
    help="Decay of the weights' moving average; 0 keeps none.",
)
@click.option(
    "--augment",
    "augmentation",
    multiple=True,
    callback=_changes,
    metavar="KEY=N",
    help="Change one augmentation setting, as in flip_vertical=1; repeatable.",
)
@click.option(
    "--size", "input_size", callback=height_and_width, metavar="N|WxH", help="Input size; by default the model's."
)
@click.option(
    "--anchors",
    type=click.Choice(["auto", "fit", "keep"]),
    default="auto",
    help="Fit the anchors to the data, or keep them. auto fits them if all the classes are new.",
)
@click.option(
    "--freeze",
    multiple=True,
    callback=_frozen,
    metavar="N|PATH",
    help="Do not train the first N layers, or this submodule; repeatable.",
)
@click.option("--bfloat16", is_flag=True, help="Compute in bfloat16; for accelerators.")
@click.option("--low-memory", is_flag=True, help="Recompute activations instead of keeping them.")
@click.option("--validations", type=_COUNT, default=10, metavar="N", help="Number of validations in the run.")
@click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="N", help="Seed for fresh weights and batches."
)
@click.option("--devices", type=_COUNT, metavar="N", help="Use only N devices.")
@click.option("--coordinator", metavar="HOST:PORT", help="Address of process 0, for a run with several processes.")
@click.option("--processes", type=_COUNT, metavar="N", help="Number of processes.")
@click.option("--process-id", type=click.IntRange(0), metavar="I", help="This process's index, from 0.")
@skip_bad_option
@click.option(
    "--skip-unknown", is_flag=True, help="Leave out objects of classes that are not trained; keep the images."
)
@stretch_contrast_option
@dialect_option
def train(
    arguments: tuple[GivenModel, str],
    weights: str | None,
    out: Path,
    names: str | None,
    model_names: str | None,
    preview: bool,
    dialect: str,
    **options: Any,
) -> None:
    """Fine-tune or train a detector. Writes the best model and names.txt to DIR, which the other commands then take.

    DATA is a Darknet .data file or list, a YOLO folder or data.yaml, a Pascal VOC or DOTA folder, or COCO's JSON.
    The heads are fitted to its classes, and keep those that they know by name.
    WEIGHTS may be a backbone file; without any, training starts afresh.
    """
    if not options["low_memory"]:
        keep_freed_memory()
    _join_processes(options.pop("coordinator"), options.pop("processes"), options.pop("process_id"))
    given, data = arguments
    if weights is not None and (holds_weights(given.source) or given.weights):
        raise jdl.JdlError(f"{given.weights or given.source} gives the weights already; leave it or --weights out")
    files = given._replace(weights=weights or given.weights).files()
    results = [(out / stem).resolve().with_suffix(suffix) for stem in ("best", "last") for suffix in _MODEL_SUFFIXES]
    for path in filter(None, files[:2]):
        if Path(path).resolve() in results and not preview:
            raise jdl.JdlError(f"{path}: the run would replace the file that it starts from; choose another --out")
    model = _load(files, model_names, given.convention, dialect, options["seed"])
    options["names"] = None if names is None else jdl.darknet.read_names(names)
    if preview:
        kept = {key: value for key, value in options.items() if key not in ("resume", "overwrite", "validation")}
        image = jdl.training.preview(model, data, log=say, **kept)
        make_folder(out)
        _images.save(image, target := out / "batches.jpg")
        print(printable(target))
    else:
        _train(model, data, out, options)


def _join_processes(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if (coordinator, processes, process_id) == (None, None, None):
        return
    if coordinator is None or processes is None or process_id is None:
        raise click.UsageError("--coordinator, --processes and --process-id go together")
    if process_id >= processes or not coordinator.rpartition(":")[2].isdecimal():
        raise click.UsageError("--coordinator must be HOST:PORT, and --process-id below --processes")
    # JAX writes its cache only in process 0. In a second run that one alone would skip compiling, and on GPUs the
    # others would wait for its part of the autotuning for ever.
    _compile_cache.turn_off()
    import jax

    address = _bind_address(coordinator) if process_id == 0 else None
    if process_id == 0:
        say(f"Waiting for the other processes at {address}")
    jax.distributed.initialize(
        coordinator, processes, process_id, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def _bind_address(coordinator: str) -> str:
    """The coordinator asks for no password, so it listens on the one address that the user named."""
    if chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return chosen
    host, _, port = coordinator.rpartition(":")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return coordinator
    if host == "localhost":
        return coordinator
    try:
        found = [ipaddress.ip_address(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        raise jdl.JdlError(f"--coordinator: cannot find the address of {host!r}: {error}") from None
    for address in sorted(found, key=lambda each: each.version):
        if not (address.is_loopback or address.is_unspecified):
            return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"
    raise jdl.JdlError(
        f"--coordinator: on this host {host} means {found[0]}, which other hosts cannot reach. Give its IP address "
        "instead, or set JAX_COORDINATOR_BIND_ADDRESS=IP:PORT; for processes on one host, write localhost"
    )


def _load(files: ModelFiles, names: str | None, convention: UserConvention, dialect: str, seed: int) -> "jdl.Model":
    from jdl.models.loading import from_files

    weights = files.weights
    model = from_files(files, dialect, names, convention, partial=weights is not None, seed=seed)
    if isinstance(model, jdl.darknet.Network) and model.fresh_layers and weights:
        say(f"{weights} ends before layer {model.fresh_layers[0]}: the rest start fresh")
    elif weights is None:
        say("Starting from fresh weights")
    return model


def _train(model: "jdl.Model", data: str, out: Path, options: dict[str, Any]) -> None:
    import jax

    from jdl._base.detector import require_spec

    console = errors()
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as bar:
        row = bar.add_task("Preparing", total=None)

        def advance(progress: jdl.training.Progress) -> None:
            text = f"step {progress.step:,}, loss {sum(progress.loss.values()):<8.4g}"
            bar.update(row, description=text, completed=progress.share, total=1)

        result = jdl.train(model, data, out, log=functools.partial(say, console=console), callback=advance, **options)
    if jax.process_index() == 0:
        print(as_text(result.evaluation), end="\n\n")
    task = require_spec("train", result.model).task
    how = "Darknet's protocol" if task == "detect" else f"task {task}"
    print(f"Best validation mAP@0.5: {result.map50:.4f} ({how}), in {counted(result.steps, 'step')}")
    if result.start_map50 is not None:
        unbeaten = all(row.get("map50", -1) < result.start_map50 for row in result.history)
        ending = ", and no later one was as good, so it is the best" if unbeaten else ""
        print(f"The starting model scored {result.start_map50:.4f}{ending}")
    if jax.process_index() == 0:
        best = ", ".join(path.name for path in sorted(out.glob("best.*")) if path.suffix in _MODEL_SUFFIXES)
        print(f"{best}, names.txt, metrics.png and report/ are in {printable(out)}")
