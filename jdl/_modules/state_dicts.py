"""Fills a module from a PyTorch state dict."""

import functools
import os
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jdl._base.errors import JdlError, WeightsError, closest, some
from jdl._base.files import PathLike, describe_impostor, reading
from jdl._modules.protocols import Transposed
from jdl._modules.tensors import stored_facts

MAX_BYTES = 2 << 30

Tensors = Mapping[str, np.ndarray]
Node = TypeVar("Node")

# PyTorch's name for a variable, and those that jdl and Flax have for it.
_VARIABLES = {"weight": ("kernel", "scale"), "running_mean": ("mean",), "running_var": ("var",)}
_COUNTER = "num_batches_tracked"  # It counts batch norm's updates, and changes no result.


def load_state_dict(
    model: nnx.Module,
    source: PathLike | Mapping[str, object],
    names: Mapping[str, str | None] | None = None,
    *,
    fresh: Collection[str] = (),
) -> None:
    """Fills a module from a PyTorch state dict, and puts it in eval mode.

    A tensor goes to the variable at the same path, after `names` has replaced the start of that path. `weight` becomes
    `kernel` or `scale`, `running_mean` becomes `mean`, and `running_var` becomes `var`. Kernels are transposed from
    [out, in, ...] to [..., in, out], also for `jdl.nn.ConvTranspose`.
    `num_batches_tracked` is not needed.

    Every other tensor must be used, and every parameter and statistic filled. If not, one error lists what is left
    over on both sides, and the model stays as it was. A state dict does not hold epsilons, paddings or activations:
    check those with `jdl.compare`.

    Args:
        model: is changed in place.
        source: a .safetensors or .npz file, or a mapping of arrays. A .pt or .pth file is a pickle, which jdl never
            opens; the error says how to convert it.
        names: from the path of a PyTorch module or tensor to the path of yours, as in {"stem.bn": "stem.norm"}. The
            longest match counts, "" is the whole model, and None leaves those tensors out. A * matches any text
            without a dot, and fills the * in the same turn of yours, as in {"layer*.bn": "stages.*.norm"}.
            `jdl.nn.ResNet`, YOLOv8, YOLO11 and YOLO26 know their originals' names, and need none.
        fresh: the paths of submodules that keep their present values, whatever the file holds, such as a new head.

    Example:
        >>> block = jdl.nn.ConvBlock(3, 2, 1, rngs=nnx.Rngs(0))
        >>> tensors = {f"1.{name}": np.full(2, 3.0) for name in ("weight", "bias", "running_mean", "running_var")}
        >>> jdl.load_state_dict(block, {"0.weight": np.ones((2, 3, 1, 1)), **tensors}, {"0": "", "1": "norm"})
        >>> print(block.kernel.shape, block.norm.var[...])
        (1, 1, 3, 2) [3. 3.]
    """
    if not isinstance(model, nnx.Module):
        raise JdlError(f"load_state_dict: model must be an NNX module, not a {type(model).__name__}")
    if isinstance(fresh, str):
        raise JdlError(f"load_state_dict: fresh must be a list of paths, as in [{fresh!r}]")
    if not isinstance(names, Mapping | None):
        raise JdlError(f"load_state_dict: names must be a mapping of paths, not a {type(names).__name__}")
    if isinstance(source, Mapping):
        tensors = {name: _as_array(name, value) for name, value in source.items()}
        where: object = "the state dict"
    elif not isinstance(source, str | os.PathLike):
        raise JdlError(f"load_state_dict: source must be a file or a state dict, not a {type(source).__name__}")
    elif stored_facts(source) is not None:
        raise WeightsError(f"{source}: jdl saved this file, so use jdl.load or jdl.training.restore")
    else:
        tensors = read_tensors(where := source)
    for kind, starts, paths in (("names", names or {}, tensors), ("fresh", fresh, by_path(model, nnx.Variable))):
        if unused := [start for start in starts if all(_renamed(path, {start: None}) is not None for path in paths)]:
            raise WeightsError(f"{where}: in {kind}, nothing starts with {some(unused)}")
    for theirs, ours in (names or {}).items():
        if ours is not None and ours.count("*") not in (0, theirs.count("*")):
            raise JdlError(f"load_state_dict: in names, {ours!r} must have as many * as {theirs!r}, or none")
    fill(model, tensors, names or original_names(model, tensors), where, fresh)


@functools.singledispatch
def original_names(model: nnx.Module, tensors: Tensors) -> Mapping[str, str | None]:
    """Returns the `names` for the state dict of a module's original, if the tensors are that."""
    return {}


def _as_array(name: str, value: object) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:  # PyTorch's tensors in bfloat16, with gradients, or on a GPU
        raise WeightsError(f"the state dict: {name} is no NumPy array ({error}); use .detach().float().cpu()") from None


def by_path(model: nnx.Module, kind: type[Node]) -> dict[str, Node]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, kind)}


def fill(
    model: nnx.Module, tensors: Tensors, names: Mapping[str, str | None], where: object, fresh: Collection[str] = ()
) -> None:
    variables, owners = by_path(model, nnx.Variable), by_path(model, nnx.Module)
    sources: dict[str, str] = {}
    unknown = []
    for name in tensors:
        if name.rpartition(".")[2] == _COUNTER or (renamed := _renamed(name, names)) is None:
            continue
        owner, dot, last = renamed.rpartition(".")
        paths = (owner + dot + each for each in (last, *_VARIABLES.get(last, ())))
        if (path := next(filter(variables.__contains__, paths), None)) is None:
            unknown.append(name)
        elif _renamed(path, dict.fromkeys(fresh)) is None:
            continue
        elif sources.setdefault(path, name) != name:
            raise WeightsError(f"{where}: {sources[path]} and {name} would both fill {path}")
    needed = [path for path, variable in variables.items() if isinstance(variable, nnx.Param | nnx.BatchStat)]
    lacking = [path for path in needed if path not in sources and _renamed(path, dict.fromkeys(fresh)) is not None]
    if unknown or lacking:
        raise WeightsError(f"{where}: {_misfit(unknown, lacking, names)}")
    arrays = {
        path: _converted(tensors[name], path, variables[path], owners.get(path.rpartition(".")[0]), f"{where}: {name}")
        for path, name in sources.items()
    }
    for path, array in arrays.items():
        variables[path].set_value(jax.device_put(array))
    model.eval()


def _renamed(name: str, names: Mapping[str, str | None]) -> str | None:
    """Of equally long matches, an exact name wins, and then the first pattern."""
    parts = name.split(".")
    patterns = [each for each in names if "*" in each]
    for length in reversed(range(len(parts) + 1)):
        start = ".".join(parts[:length])
        for pattern in [start] if start in names else patterns:
            if match := re.fullmatch(re.escape(pattern).replace(r"\*", "([^.]+)"), start):
                if (replacement := names[pattern]) is None:
                    return None
                for text in match.groups():
                    replacement = replacement.replace("*", text, 1)
                return ".".join(filter(None, [replacement, *parts[length:]]))
    return name


def _misfit(unknown: list[str], lacking: list[str], names: Mapping[str, str | None]) -> str:
    findings = [f"has unknown tensors ({len(unknown)}): {some(unknown, 5)}"] if unknown else []
    if lacking:
        findings.append(f"lacks tensors ({len(lacking)}) for the model's {some(lacking, 5)}")
        source = _renamed(lacking[0], {ours: theirs for theirs, ours in names.items() if ours is not None})
        if source and source != lacking[0]:
            findings.append(f"the first belongs in {source.rpartition('.')[0] or source}")
    if unknown and (near := closest(unknown[0], lacking)):
        findings.append(f"should {unknown[0]} fill {near}?")
    return "; ".join(findings)


def _converted(array: np.ndarray, path: str, variable: nnx.Variable, owner: object, where: str) -> np.ndarray:
    axes = tuple(range(len(variable.shape)))
    if path.rpartition(".")[2] == "kernel" and len(axes) > 1 and not where.endswith("kernel"):  # as Flax names it
        if isinstance(owner, nnx.ConvTranspose):  # A kernel with equal channels would fit, and give wrong values.
            raise WeightsError(f"{where} is for nnx.ConvTranspose, which mirrors its kernel; use jdl.nn.ConvTranspose")
        axes = (axes[-1], axes[-2], *axes[:-2])
        if isinstance(owner, Transposed) and array.ndim == 4:
            groups = owner.feature_group_count  # PyTorch has [in, out / groups, ...] here.
            array = array if len(array) % groups else np.concatenate(np.split(array, groups), 1).swapaxes(0, 1)
    if array.shape != (needed := tuple(variable.shape[axis] for axis in axes)):
        raise WeightsError(f"{where} has shape {array.shape}, but must have {needed}")
    has_finite_floats = jnp.issubdtype(array.dtype, np.floating) and np.isfinite(array).all()
    if jnp.issubdtype(variable.dtype, np.floating) and not has_finite_floats:
        raise WeightsError(f"{where} must hold finite floats")
    if isinstance(variable, nnx.BatchStat) and path.rpartition(".")[2] == "var" and (array < 0).any():
        raise WeightsError(f"{where} is a variance, but has a negative value")
    return array.astype(variable.dtype).transpose(np.argsort(axes).tolist())


def prefix_of(tensors: Tensors, name: str) -> str | None:
    """Returns what precedes this name in a tensor's, such as DataParallel's "module.", or None if none has it."""
    return next((each.removesuffix(name) for each in tensors if f".{each}".endswith(f".{name}")), None)


def without_prefix(tensors: Tensors, name: str) -> Tensors | None:
    prefix = prefix_of(tensors, name)
    return None if prefix is None else {each.removeprefix(prefix): array for each, array in tensors.items()}


def read_tensors(path: PathLike) -> dict[str, np.ndarray]:
    with reading(path, WeightsError) as file:
        start = file.read(256)
    if impostor := describe_impostor(start):
        raise WeightsError(f"{path}: this is not a weights file but {impostor}")
    try:
        members = []
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
        if start.startswith(b"\x80\x02\x8a") or any(member.filename.endswith(".pkl") for member in members):
            raise _pickle_error(path)
        if max(Path(path).stat().st_size, sum(member.file_size for member in members)) > MAX_BYTES:
            raise WeightsError(f"{path}: holds over {MAX_BYTES >> 30} GiB, which is jdl's limit for a state dict")
        if not members:
            return safetensors.numpy.load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays}
    except WeightsError:
        raise
    except Exception as error:  # both libraries raise many kinds for a damaged file
        hint = '. If it was a checkpoint, save only its state dict, such as state["model"]' * ("pickle" in str(error))
        raise WeightsError(f"{path}: is not a whole .npz or safetensors file: {error}{hint}") from None


def _pickle_error(path: PathLike) -> WeightsError:
    error = WeightsError(
        f"{path}: is a PyTorch pickle, which jdl never opens. If you trust it, convert it where PyTorch is installed:"
    )
    error.add_note(
        f"state = torch.load({str(path)!r}, 'cpu', weights_only=True)"
        f"  # from Ultralytics: ultralytics.YOLO({str(path)!r}).model.state_dict()"
    )
    error.add_note(f"numpy.savez({str(Path(path).with_suffix('.npz'))!r}, **state)")
    return error
