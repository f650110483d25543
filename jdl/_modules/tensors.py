"""The state of a model that has no format of its own, as safetensors."""

import dataclasses
import functools
import inspect
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jdl._base import checks
from jdl._base.detector import conventions, info_of
from jdl._base.errors import JdlError, WeightsError, some, warn
from jdl._base.files import PathLike, reading, writing
from jdl._base.migrations import TENSORS
from jdl._modules.building import frozen
from jdl._modules.factored import Factored

_VERSION_KEY = "jdl_format"
_RANDOM_KEY = "jdl_random_state"
_MODEL_KEY = "jdl_model"
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_MODES = ("use_running_average", "deterministic")
_NOT_STRUCTURE = (*_MODES, "class_names", "fresh_layers")


class Facts(NamedTuple):
    """What a file says of its model, besides the arrays."""

    architecture: dict[str, Any] | None = None
    names: list[str] | None = None
    spec: dict[str, Any] | None = None  # the fields that are not functions
    in_eval_mode: bool = False
    keypoints: list[int] | None = None  # [P, D] of a pose model

    @property
    def is_quantized(self) -> bool:
        return (self.architecture or {}).get("kind") == "Quantized"


class _Header(NamedTuple):
    facts: Facts
    random: set[str]  # the names of the random streams' arrays
    has_every_variable: bool


@functools.singledispatch
def set_conventions(model: Any, fields: Mapping[str, Any]) -> None:
    """Changes fields of the model's `detector_spec` in place. A wrapper of another model registers here."""
    now = conventions(model.detector_spec)
    changes = {name: frozen(value) for name, value in fields.items() if np.asarray(value).tolist() != now[name]}
    if not changes:
        return
    if isinstance(found := inspect.getattr_static(model, "detector_spec"), property) and found.fset is None:
        raise JdlError(
            f"{type(model).__name__}: its detector_spec is a property, so it cannot take "
            f"{', '.join(f'{name}={value}' for name, value in changes.items())}. Make it an attribute"
        )
    model.detector_spec = dataclasses.replace(model.detector_spec, **changes)


@functools.singledispatch
def check_architecture(model: object, stored: Mapping[str, Any], path: PathLike) -> None:
    """Raises if weights of the `stored` architecture would fit the model's shapes, but mean something else in it."""


@functools.singledispatch
def architecture_of(model: object) -> dict[str, Any] | None:
    """What `jdl.load` needs to build the model again, as JSON. Each of jdl's own architectures registers here."""
    return None


@functools.singledispatch
def factored_variables(module: object) -> dict[int, Factored]:
    """The variables that a module uses only rounded, by their ids. They are saved as integers."""
    return {}


def described(model: nnx.Module, kind: Callable[..., nnx.Module], **options: Any) -> dict[str, Any] | None:
    """Returns the architecture `kind(**options)`, or None if the model has been changed from that."""
    fresh = nnx.eval_shape(lambda: kind(**options, rngs=nnx.Rngs(0)))
    return {"kind": kind.__name__, **options} if same_structure(model, fresh) else None


def same_structure(model: nnx.Module, fresh: nnx.Module) -> bool:
    """Whether a model still has the submodules and the options that it was built with."""

    def options(module: nnx.Module) -> dict[str, Any]:
        plain = {name: value for name, value in vars(module).items() if isinstance(value, str | int | float | tuple)}
        return {name: value for name, value in plain.items() if name[0] != "_" and name not in _NOT_STRUCTURE}

    ours, theirs = (
        [(path, type(node), options(node)) for path, node in nnx.iter_graph(each) if isinstance(node, nnx.Module)]
        for each in (model, fresh)
    )
    return ours == theirs


class _Leaf(NamedTuple):
    name: str
    holder: Any  # its Variable, or the array itself if it is a plain attribute
    value: Any


def _entries(state: nnx.State) -> Iterator[_Leaf]:
    """Yields each array in the order of the state's leaves. A Variable may hold a tree of arrays."""
    for path, holder in jax.tree.leaves_with_path(state, lambda node: isinstance(node, nnx.Variable)):
        value = holder.get_value() if isinstance(holder, nnx.Variable) else holder
        for inner, leaf in jax.tree.leaves_with_path(value):
            yield _Leaf(jax.tree_util.keystr((*path, *inner), simple=True, separator="."), holder, leaf)


def is_key(value: object) -> bool:
    return isinstance(value, _ARRAYS) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _stored(value: Any) -> np.ndarray:
    array = np.array(jax.random.key_data(value) if is_key(value) else value, order="C")
    return array.astype(np.float32) if jnp.issubdtype(array.dtype, np.floating) and array.itemsize < 4 else array


def keypoints_of(model: nnx.Module) -> list[int] | None:
    """Returns [P, D] of the keypoints that a pose model gives for each object, and None for any other model."""
    spec = info_of(model).spec
    if spec is None or spec.task != "pose":
        return None
    x = jax.ShapeDtypeStruct((1, *spec.input_shape), np.float32)
    return list(jax.eval_shape(lambda x: spec.decode(nnx.clone(model)(x), x.shape[1:3])[2], x).shape[2:])


def save(model: nnx.Module, path: PathLike) -> None:
    entries = list(_entries(nnx.state(model)))
    random = [each.name for each in entries if isinstance(each.holder, nnx.RngState)]
    arrays: dict[str, np.ndarray] = {}
    factored = {key: each for _, node in nnx.iter_modules(model) for key, each in factored_variables(node).items()}
    for name, holder, value in entries:
        integers, factors = factored.get(id(holder), (value, ()))
        arrays |= {name: _stored(integers)} | {f"{name}:{n}": _stored(factor) for n, factor in enumerate(factors)}
    metadata = {_VERSION_KEY: "4" if factored else "3", _RANDOM_KEY: json.dumps(random)}
    spec, names = info_of(model)[:2]
    modes = [vars(node)[name] for _, node in nnx.iter_modules(model) for name in _MODES if name in vars(node)]
    facts = Facts(
        architecture_of(model),
        list(checks.class_names("save", names)) if names else None,
        conventions(spec) if spec else None,
        all(modes),
        keypoints_of(model),
    )
    metadata[_MODEL_KEY] = json.dumps(facts._asdict())
    content = memoryview(safetensors.numpy.save(arrays, metadata))
    # safetensors writes the metadata in a random order, and equal models should give equal bytes.
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(bytes(content[8:end])), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with writing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.write(content[end:])


def _header(metadata: Mapping[str, str], path: PathLike) -> _Header:
    """Another program's file is read as one of the first format."""
    try:
        content = {"model": json.loads(metadata.get(_MODEL_KEY, "{}")), "has_every_variable": True}
        content = TENSORS.upgraded(content, metadata.get(_VERSION_KEY, 1), path)
        facts = Facts(**content["model"])
        for value, kind in zip(facts, (dict, list, dict, bool, list), strict=True):
            if not isinstance(value, kind | None):
                raise TypeError
        return _Header(facts, set(json.loads(metadata.get(_RANDOM_KEY, "[]"))), content["has_every_variable"])
    except WeightsError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise WeightsError(f"{path}: its description of the model is damaged") from None


def stored_facts(path: PathLike) -> Facts | None:
    """Reads what a file says of its model. Returns None if jdl did not write it."""
    try:
        with reading(path, WeightsError), safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return None
    return _header(metadata, path).facts if _VERSION_KEY in metadata else None


def restore(model: nnx.Module, path: PathLike) -> None:
    """Fills a model that you built from the .safetensors file of `jdl.save` or of a run.

    The model also gets the saved one's `class_names` and the fields of its `detector_spec`, such as the input size.
    If that was in eval mode, as a run's is, so is this.

    jdl's own architectures need only `jdl.load`. Build any other with the classes that it was trained for; for
    an SSD, one more for the background. The file and the model must have the same variables, of any kind, except
    that either may lack random streams. Another program's file needs only Params and BatchStats; a warning names
    the other variables, which stay as they are.

    Args:
        model: is changed in place.
        path: the file.

    Example:
        >>> import safetensors.numpy
        >>> safetensors.numpy.save_file({"scale": np.float32([3, 4])}, tmp_path / "best.safetensors")
        >>> model = jdl.nn.L2Normalize(2)
        >>> jdl.training.restore(model, tmp_path / "best.safetensors")
        >>> print(model.scale[...])
        [3. 4.]
    """
    if not isinstance(model, nnx.Module):
        raise JdlError(f"restore: model must be an NNX module, not a {type(model).__name__}")
    facts = stored_facts(path) or Facts()
    check_architecture(model, facts.architecture or {}, path)
    fill(model, path, facts)


@functools.singledispatch
def fill(model: Any, path: PathLike, facts: Facts) -> None:
    if facts.is_quantized:
        raise WeightsError(f"{path}: holds a quantised model; open it with jdl.load, or restore jdl.Quantized(model)")
    state = nnx.state(model)
    entries = list(_entries(state))
    try:
        with reading(path, WeightsError), safetensors.safe_open(path, "np") as file:
            names = set(_names_to_read(file, entries, path))
            leaves = [_leaf(file, entry, path) if entry.name in names else entry.value for entry in entries]
    except (safetensors.SafetensorError, TypeError) as error:
        raise WeightsError(f"{path}: is not a whole safetensors file: {error}") from None
    if facts.spec and info_of(model).spec:
        try:
            checks.image_shape("its input", facts.spec["input_shape"])
            set_conventions(model, facts.spec)
        except (ValueError, TypeError, LookupError) as error:
            raise WeightsError(f"{path}: its detector_spec cannot be restored: {error}") from None
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(state), leaves))
    if facts.names:
        model.class_names = tuple(map(str, facts.names))
    if facts.in_eval_mode:
        model.eval()


def _leaf(file: safetensors.safe_open, entry: _Leaf, path: PathLike) -> Any:
    """Each array goes to its device before the next is read, so that the weights are not in memory twice."""
    name, holder, like = entry
    array = _read(file, name, like, path)
    if isinstance(holder, nnx.Param | nnx.BatchStat) and not np.isfinite(array).all():
        raise WeightsError(f"{path}: {name} holds NaN or infinity")
    return jax.block_until_ready(_like(like, array))


def _read(file: safetensors.safe_open, name: str, like: Any, path: PathLike) -> np.ndarray:
    array = file.get_tensor(name)
    if array.dtype != np.int8 or not jnp.issubdtype(jnp.result_type(like), jnp.floating):
        return array
    keys = itertools.takewhile(set(file.keys()).__contains__, (f"{name}:{n}" for n in itertools.count()))
    factors = tuple(map(file.get_tensor, keys))
    shapes = set(itertools.product(*((1, length) for length in array.shape)))
    if not factors or not shapes.issuperset(each.shape for each in factors):
        raise WeightsError(f"{path}: the scales of {name} are missing, or do not fit it")
    return Factored(array, factors).product()


def _names_to_read(file: safetensors.safe_open, entries: list[_Leaf], path: PathLike) -> list[str]:
    """Checks the file against the model by its header alone."""
    header = _header(file.metadata() or {}, path)
    theirs = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    ours = {
        name: (jax.eval_shape(jax.random.key_data, value).shape if is_key(value) else np.shape(value))
        for name, _, value in entries
    }
    theirs = {name: shape for name, shape in theirs.items() if name in ours or not _is_factor(name, theirs)}
    random = header.random | {name for name, holder, _ in entries if isinstance(holder, nnx.RngState)}
    others = {name for name, holder, _ in entries if not isinstance(holder, nnx.Param | nnx.BatchStat)}
    unsaved = set() if header.has_every_variable else others - random - theirs.keys()
    for name in sorted((ours.keys() | theirs.keys()) - random - unsaved):
        stored = theirs.get(name, "absent")
        needed = ours.get(name, "absent")
        if stored != needed:
            raise WeightsError(f"{path}: {name} is {stored} in the file, but {needed} in the model")
    if unsaved:
        warn(path, f"holds only Params and BatchStats, so these keep the values they have: {some(sorted(unsaved), 10)}")
    return [name for name in ours if ours[name] == theirs.get(name)]


def _is_factor(name: str, names: Collection[str]) -> bool:
    """An int8 array's scales are named "<its name>:0" and so on."""
    array, _, number = name.rpartition(":")
    return array in names and number.isdecimal()


def _like(value: Any, array: np.ndarray) -> Any:
    if is_key(value):
        return jax.random.wrap_key_data(jnp.asarray(array), dtype=value.dtype)
    return jax.device_put(array.astype(value.dtype, copy=False)) if isinstance(value, _ARRAYS) else type(value)(array)
