"""The state of a model that has no format of its own, as safetensors."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jdl._base import checks
from jdl._base.errors import WeightsError, some, warn
from jdl._base.files import PathLike, reading, writing

# Format 1 holds only Params and BatchStats. Format 2 holds every array, and lists those of the random streams.
_FORMATS = ("1", "2")
_VERSION_KEY = "jdl_format"
_RANDOM_KEY = "jdl_random_state"
_MODEL_KEY = "jdl_model"
_NOT_STRUCTURE = ("use_running_average", "deterministic", "class_names", "fresh_layers")


@functools.singledispatch
def architecture_of(model: Any) -> dict[str, Any] | None:
    """What `jdl.load` needs to build the model again, as JSON. Each of jdl's own architectures registers here."""
    return None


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


class _Entry(NamedTuple):
    name: str
    holder: Any  # its Variable, or the array itself if it is a plain attribute
    value: Any


def _entries(state: nnx.State) -> Iterator[_Entry]:
    """Yields each array in the order of the state's leaves. A Variable may hold a tree of arrays."""
    for path, holder in jax.tree.leaves_with_path(state, lambda node: isinstance(node, nnx.Variable)):
        value = holder.get_value() if isinstance(holder, nnx.Variable) else holder
        for inner, leaf in jax.tree.leaves_with_path(value):
            yield _Entry(jax.tree_util.keystr((*path, *inner), simple=True, separator="."), holder, leaf)


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def _stored(value: Any) -> np.ndarray:
    array = np.array(jax.random.key_data(value) if is_key(value) else value, order="C")
    return array.astype(np.float32) if jnp.issubdtype(array.dtype, np.floating) and array.itemsize < 4 else array


def save(model: nnx.Module, path: PathLike) -> None:
    entries = list(_entries(nnx.state(model)))
    random = [each.name for each in entries if isinstance(each.holder, nnx.RngState)]
    metadata = {_VERSION_KEY: _FORMATS[-1], _RANDOM_KEY: json.dumps(random)}
    names = getattr(model, "class_names", None)
    metadata[_MODEL_KEY] = json.dumps(
        {"architecture": architecture_of(model), "names": names and checks.class_names("save", names)}
    )
    with writing(path) as file:
        file.write(safetensors.numpy.save({each.name: _stored(each.value) for each in entries}, metadata))


def stored_model(path: PathLike) -> dict[str, Any] | None:
    """The "architecture" and the "names" in the header of a file that jdl wrote. Either may be None."""
    try:
        with reading(path, WeightsError), safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        facts = json.loads(metadata.get(_MODEL_KEY, "{}"))
        return {key: facts.get(key) for key in ("architecture", "names")} if _VERSION_KEY in metadata else None
    except safetensors.SafetensorError:
        return None
    except (ValueError, AttributeError, RecursionError):
        raise WeightsError(f"{path}: its description of the model is damaged") from None


def restore(model: nnx.Module, path: PathLike) -> None:
    """Fills a model that you built from the .safetensors file of `jdl.save` or of a run.

    jdl's own architectures need only `jdl.load`. Build any other with the classes that it was trained for; for
    an SSD, one more for the background. The file and the model must have the same variables, of any kind, except
    that either may lack random streams. A file of the first format has only Params and BatchStats; a warning names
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
    state = nnx.state(model)
    entries = list(_entries(state))
    try:
        with reading(path, WeightsError), safetensors.safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in _names_to_read(file, entries, path)}
    except (safetensors.SafetensorError, TypeError, json.JSONDecodeError) as error:
        raise WeightsError(f"{path}: is not a whole safetensors file: {error}") from None
    for name, holder, _ in entries:
        if isinstance(holder, nnx.Param | nnx.BatchStat) and not np.isfinite(arrays[name]).all():
            raise WeightsError(f"{path}: {name} holds NaN or infinity")
    leaves = [_like(value, arrays[name]) if name in arrays else value for name, _, value in entries]
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(state), leaves))


def _names_to_read(file: Any, entries: list[_Entry], path: PathLike) -> list[str]:
    """Checks the file against the model by its header alone."""
    metadata = file.metadata() or {}
    if (version := metadata.get(_VERSION_KEY, "1")) not in _FORMATS:
        raise WeightsError(f"{path}: has format {version}, and this jdl reads formats {' and '.join(_FORMATS)}")
    theirs = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    ours = {
        name: (jax.eval_shape(jax.random.key_data, value).shape if is_key(value) else np.shape(value))
        for name, _, value in entries
    }
    random = {name for name, holder, _ in entries if isinstance(holder, nnx.RngState)}
    random.update(json.loads(metadata.get(_RANDOM_KEY, "[]")))
    others = {name for name, holder, _ in entries if not isinstance(holder, nnx.Param | nnx.BatchStat)}
    unsaved = others - random - theirs.keys() if version == "1" else set()
    for name in sorted((ours.keys() | theirs.keys()) - random - unsaved):
        stored = theirs.get(name, "absent")
        needed = ours.get(name, "absent")
        if stored != needed:
            raise WeightsError(f"{path}: {name} is {stored} in the file, but {needed} in the model")
    if unsaved:
        warn(path, f"holds only Params and BatchStats, so these keep the values they have: {some(sorted(unsaved), 10)}")
    return [name for name in ours if ours[name] == theirs.get(name)]


def _like(value: Any, array: np.ndarray) -> Any:
    if is_key(value):
        return jax.random.wrap_key_data(jnp.asarray(array), dtype=value.dtype)
    return jax.device_put(array.astype(value.dtype)) if hasattr(value, "dtype") else type(value)(array)
