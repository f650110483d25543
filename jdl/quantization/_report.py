"""The lines that say what quantising a model gained and lost."""

import time
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from flax import nnx

from jdl._base.errors import DataError, counted, some
from jdl.data import Dataset
from jdl.evaluation import evaluate
from jdl.inference import Predictor
from jdl.quantization._measuring import MeasuredLayer
from jdl.quantization._model import Quantized

_TIMING_SECONDS = 1
_TIMING_ROUNDS = (3, 15)  # at least, and at most


def of_layers(model: Quantized, layers: Mapping[str, MeasuredLayer]) -> Iterator[str]:
    rounded = [layers[name] for name in model.roundings]
    share = sum(each.products for each in rounded) / sum(each.products for each in layers.values())
    yield f"In int8: {len(rounded)} of {counted(len(layers), 'convolution')}, with {share:.0%} of their multiply-adds"
    if sensitive := [name for name, each in layers.items() if each.saving and name not in model.roundings]:
        names = some([name.removesuffix(".kernel") for name in sensitive], 5)
        yield f"  {len(sensitive)} left in floats for accuracy: {names}"
    if unprofitable := sum(not each.saving for each in layers.values()):
        yield f"  {unprofitable} left in floats, as int8 would be no faster"
    before, after = (sum(leaf.nbytes for leaf in _arrays(each)) for each in (model.model, model))
    after -= sum(3 * each.kernel.size for each in rounded)
    yield f"Size of the saved weights: {before / 1e6:.3g} MB -> {after / 1e6:.3g} MB"


def _arrays(model: nnx.Module) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(nnx.state(model)) if hasattr(leaf, "nbytes")]


def of_speed(original: Predictor, rounded: Predictor, x: np.ndarray) -> str:
    """The two take turns, so that other work on the machine slows both alike."""
    batch = jax.device_put(x[None])
    rounds: list[list[float]] = []
    while len(rounds) < _TIMING_ROUNDS[0] or (len(rounds) < _TIMING_ROUNDS[1] and np.sum(rounds) < _TIMING_SECONDS):
        rounds.append([_seconds(each, batch) for each in (original, rounded)])
    before, after = np.median(rounds, 0) * 1e3
    remark = "" if after < before else "; int8 is no faster on this machine"
    return f"Time for one image: {before:.1f} ms -> {after:.1f} ms{remark}"


def _seconds(predictor: Predictor, x: jax.Array) -> float:
    start = time.perf_counter()
    jax.block_until_ready(predictor(x))
    return time.perf_counter() - start


def of_labels(original: Predictor, rounded: Predictor, dataset: Dataset) -> str:
    try:
        before, after = (evaluate(each, dataset).map50 for each in (original, rounded))
    except DataError as error:  # Calibration needs no labels, so bad ones are no error here.
        return f"No mAP: {error}"
    return f"mAP@0.5 on {counted(len(dataset), 'image')}: {before:.4f} -> {after:.4f}"
