"""Chooses which convolutions of a model to round, and checks the result."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.detector import DetectorSpec
from jdl._base.errors import DataError, JdlError, counted, to_stderr
from jdl.data import Dataset
from jdl.inference import Predictor, for_inference
from jdl.quantization import _report
from jdl.quantization._agreement import OnDetections, OnOutputs
from jdl.quantization._choosing import Option, choose
from jdl.quantization._fitting import Grid, best_grids, bfloat16_cost, fitted, output_cost
from jdl.quantization._images import Images, chosen_images, inputs_of
from jdl.quantization._measuring import MeasuredLayer, Meter
from jdl.quantization._model import Quantized
from jdl.quantization._rounding import Rounding
from jdl.quantization._tracing import kernels_of

_SAVING_WITH_GAINS = 0.8  # the share of int8's saving that is left after multiplying the input by gains
_FIRST_BUDGET = 0.5  # of the allowed squared error; the estimate ignores correlated errors and unseen images
_OUTPUT_ERROR = 0.6  # the share of `max_error` that an export may add by rounding outputs
_BFLOAT16_ERROR = 0.15  # and that one layer in floats may add by running in 16 bits
_ATTEMPTS = 6


def quantize(
    model: Callable[[jax.Array], Any],
    images: Images,
    *,
    max_error: float = 0.08,
    max_images: int = 32,
    log: Callable[[str], None] | None = to_stderr,
) -> Quantized:
    """Returns a copy of a trained model whose convolutions run in 8-bit integers, as far as its results allow.

    It measures what rounding each convolution costs, and leaves in floats those that cost too much or would gain no
    time. It then checks the copy against the original on the images' mirror images, and rounds less until they agree.
    A detector is judged by its boxes, scores and any masks, keypoints or angles, and any other model by its outputs.

    Args:
        model: what `jdl.load` returned, or any NNX or Equinox module of one NHWC array. It is not changed.
        images: a few dozen like those that the model will see: a folder, paths, arrays or a `Dataset`. They need no
            labels. A model without a `detector_spec` takes float arrays as they are, as its inputs.
        max_error: how far the copy may differ, from 0 to 1. For a detector it is 1 minus the agreement of their boxes,
            and otherwise the error of the outputs over their standard deviation.
        max_images: of more images than this, so many are taken at even intervals.
        log: takes the report's lines: the layers, the size, the agreement, the time and, for a `Dataset`, the mAP.
            With None, the time and the mAP are not measured.

    Raises:
        JdlError: if no convolution can be rounded within `max_error`, or none would gain by it.
        DataError: if a detector finds nothing in the images.

    Example:
        >>> images = [jdl.demo.scene(seed).image for seed in range(8)]
        >>> small = jdl.quantize(jdl.load("demo"), images, log=None)
        >>> len(jdl.detect(jdl.for_inference(small), jdl.demo.scene(3).image))
        3
    """
    checks.model("quantize", model)
    if isinstance(model, Predictor):
        raise JdlError("quantize: takes the model, and not what for_inference made of it")
    if not isinstance(max_error, numbers.Real) or not 0 < max_error < 1:
        raise JdlError(f"quantize: max_error must be between 0 and 1, not {max_error!r}")
    checks.positive("quantize", "max_images", max_images)
    original = nnx.clone(Quantized(model))
    original.eval()
    if any(isinstance(node, Rounding) for _, node in nnx.iter_modules(original)):
        raise JdlError("quantize: the model is quantised already. To calibrate it again, pass its `model` attribute")

    info = original.model_info()
    stretch_contrast = any(
        each.stretch_contrast for each in (images, info.spec) if isinstance(each, Dataset | DetectorSpec)
    )
    taken, total = chosen_images(images, max_images, stretch_contrast)
    inputs, mirrored = inputs_of(info, taken, stretch_contrast)
    if all((x == x[0, 0]).all() for x in inputs):
        raise DataError("quantize: the images are blank; give some like those that the model will see")
    meter = Meter(original.model, inputs[0].shape)
    layers = {name: layer for name, layer in meter.layers.items() if layer.saving}
    if not layers:
        raise JdlError(
            "quantize: int8 would speed up none of the model's layers. It suits 2D convolutions in float32 that are "
            "neither thin nor grouped, and whose kernels are the model's own variables"
        )
    say = log or (lambda _: None)
    say(f"Calibrating on {f'{len(taken)} of ' if len(taken) < total else ''}{counted(total, 'image')}")
    reference = for_inference(original.model)
    judge = _judge(_outputs(reference, mirrored), original)
    meter.measure(inputs, judge.errors)

    grids = {name: best_grids(layer) for name, layer in layers.items()}
    options = _options(layers, grids)
    allowed = max_error**2 * judge.total
    budget = _FIRST_BUDGET * allowed
    for _ in range(_ATTEMPTS):
        if not (picked := choose(options, budget)):
            break
        chosen = {name: grids[name][index] for name, index in picked.items()}
        result = _rounded(original, layers, chosen, allowed)
        predictor = for_inference(result)
        error = judge.error_of(_outputs(predictor, mirrored))
        if error <= max_error:
            for line in _report.of_layers(result, meter.layers):
                say(line)
            say(f"Agreement with the original's {judge.subject}: {1 - error:.3f}")
            if log:
                log(_report.of_speed(reference, predictor, inputs[0]))
            if log and isinstance(images, Dataset) and result.detector_spec:
                log(_report.of_labels(reference, predictor, images))
            return result
        say(f"With {counted(len(picked), 'convolution')} in int8 the agreement is only {1 - error:.3f}; trying fewer")
        spent = sum(options[name][index].cost for name, index in picked.items())
        budget = spent * np.fmax(0.7 * (max_error / error) ** 2, 0.05)
    raise JdlError(
        f"quantize: found no convolutions that can be rounded while the model's {judge.subject} stay within "
        f"max_error={max_error:g} of the original's. Keep it in floats, or try for_inference's dtype=jnp.bfloat16"
    )


def _outputs(predictor: Predictor, inputs: Sequence[np.ndarray]) -> list[Any]:
    return [jax.device_get(predictor(x[None])) for x in inputs]


def _judge(outputs: Sequence[Any], model: Quantized) -> OnDetections | OnOutputs:
    if model.detector_spec is None:
        return OnOutputs(outputs)
    judge = OnDetections(outputs, model.detector_spec)
    if judge.finds_nothing:
        raise DataError(
            "quantize: the model finds next to nothing in these images, so nothing would show what rounding does to "
            "its detections. Give images of what it is meant to find"
        )
    # A head without NMS may give only its best rows. Those change places, so its raw outputs cannot be compared.
    return OnOutputs(outputs) if judge.finds_everything and model.detector_spec.nms else judge


def _options(layers: Mapping[str, MeasuredLayer], grids: Mapping[str, tuple[Grid, Grid]]) -> dict[str, list[Option]]:
    """Each cost is above 0, so that a smaller budget also drops layers through which no gradient flows."""
    floor = 1e-3 * np.median(np.nan_to_num([plain.cost for plain, _ in grids.values()])) + 1e-20
    return {
        name: [
            Option(grid.cost + floor, share * layers[name].saving)
            for grid, share in zip(pair, (1, _SAVING_WITH_GAINS), strict=True)
        ]
        for name, pair in grids.items()
    }


def _rounded(
    original: Quantized, layers: Mapping[str, MeasuredLayer], grids: Mapping[str, Grid], budget: float
) -> Quantized:
    model = nnx.clone(original)
    variables = kernels_of(model.model)
    # A head's outputs have no known range: the logits of a class that the images lack would be cut off.
    hidden = [name for name in grids if not layers[name].is_last]
    options = {name: [Option(output_cost(layers[name]), layers[name].products)] for name in hidden}
    outputs = choose(options, _OUTPUT_ERROR**2 * budget)
    for name, grid in grids.items():
        model.roundings[name], kernel = fitted(layers[name], grid, name in outputs)
        variables[name].set_value(jax.device_put(kernel))
    in_floats = sorted(layers.keys() - grids.keys())
    model.exact = tuple(name for name in in_floats if bfloat16_cost(layers[name]) > _BFLOAT16_ERROR**2 * budget)
    return model
