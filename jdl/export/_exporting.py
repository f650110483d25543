"""Writes a model as a checked ONNX file."""

import itertools
import json
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.detector import METADATA_VERSION, DetectorSpec, conventions, info_of
from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._base.files import PathLike, writing
from jdl._graph.onnx_graph import UntranslatableError
from jdl._graph.plan import Plan
from jdl._graph.tracing import Model, Snapshot, trace
from jdl._modules.wrapping import as_module
from jdl.export._destination import check_destination
from jdl.export._file import serialize
from jdl.export._half_precision import in_float16
from jdl.export._suppression import with_nms
from jdl.export._translation import translate
from jdl.export._verification import FLOAT16_TOLERANCE, run, verify
from jdl.inference import Predictor


def export_onnx(
    model: Model,
    path: PathLike,
    *,
    outputs: str | None = None,
    dynamic_batch: bool = False,
    input_shape: Sequence[int] | None = None,
    detector_spec: DetectorSpec | None = None,
    nms: bool = False,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    dtype: jax.typing.DTypeLike = "float32",
) -> float:
    """Writes a model in eval mode as ONNX, whose one input, "input", is float32 [N, C, H, W].

    The file is written only once it has passed ONNX's full checker, and has matched the model in ONNX Runtime
    on a random image. Its metadata holds the class names and the pixel convention. It needs the "export" extra.
    A model from `quantize` is written with QuantizeLinear and DequantizeLinear around its rounded convolutions.

    Args:
        model: what `jdl.load` returned, or any NNX module, Equinox module or function of one NHWC array.
        path: the file to write. One that is there already is replaced only if it is an ONNX file that jdl wrote.
        outputs: "boxes" gives "boxes" [N, K, 4], as (x1, y1, x2, y2) in fractions of the input, and "scores"
            [N, K, classes], before any threshold or NMS. "raw" gives the arrays of `model(x)` as "output_0",
            "output_1" and so on, with maps in NCHW. None means boxes for a detector, and raw for the rest.
        dynamic_batch: let N be any number, instead of 1.
        input_shape: (height, width) or (height, width, channels); by default the model's own.
        detector_spec: how to decode boxes; by default the model's attribute of that name.
        nms: end the boxes with per-class NMS. The one output is then "detections" [D, 7], whose rows hold the image's
            index, the class, the score and the box.
        score_threshold: with `nms`, keep only the boxes with a higher score than this.
        iou_threshold: with `nms`, drop a box that overlaps a better one of its class by more than this.
        dtype: float32 or float16, for the network's weights and maps. The input, the decoding, NMS and the outputs are
            always float32.

    Returns:
        The largest relative error that ONNX Runtime made.

    Raises:
        JdlError: with the name of a JAX operation that has no translation, or with the output that did not match.

    Example:
        >>> jdl.export_onnx(jdl.load("demo"), tmp_path / "demo.onnx", input_shape=(32, 48)) < 1e-4
        True
    """
    if not callable(model) or isinstance(model, Predictor):
        raise JdlError(f"export_onnx: model must be a module or a function, not a {type(model).__name__}")
    info = info_of(model)
    spec = detector_spec or info.spec
    outputs = ("boxes" if spec or nms else "raw") if outputs is None else outputs
    checks.choice("export_onnx", "outputs", outputs, ("boxes", "raw"))
    if outputs == "boxes" and spec is None:
        reason = info.why_no_detector
        raise JdlError(reason or "export_onnx: this model has no detection head, so its outputs can only be raw")
    if nms and (outputs != "boxes" or not (0 <= score_threshold <= 1 and 0 <= iou_threshold <= 1)):
        raise JdlError("export_onnx: NMS needs the boxes as outputs, and thresholds from 0 to 1")
    precision = getattr(dtype, "__name__", str(dtype))
    checks.choice("export_onnx", "dtype", precision, ("float32", "float16"))
    shape = _input_shape(input_shape, spec.input_shape if spec else info.input_shape)
    for library in ("onnx", "onnxruntime"):
        require(library, "export")
    check_destination(path)

    module = nnx.clone(_Outputs(model, spec if outputs == "boxes" else None))
    module.eval()
    module.set_attributes(rounds_output=True, raise_if_not_found=False)  # for a quantised model's convolutions
    with writing(path) as file:
        snapshot = Snapshot(module)
        plan, batch = _trace(snapshot, shape, dynamic_batch)
        names = ["boxes", "scores"] if outputs == "boxes" else [f"output_{n}" for n in range(len(plan.outputs))]
        try:
            results = dict(zip(names, plan.outputs, strict=True))
            metadata = _metadata("detections" if nms else outputs, spec, shape, info.names)
            data = serialize(translate(plan, batch), plan.input, results, metadata)
        except UntranslatableError as error:
            raise JdlError(f"export_onnx: {error}") from None
        x = _random_images(2 if dynamic_batch else 1, shape, spec)
        with jax.default_matmul_precision("highest"):
            wanted = jax.device_get(nnx.jit(_Outputs.__call__)(module, jax.device_put(x)))
        wanted = dict(zip(names, wanted, strict=True))
        largest_error = verify(data, x, wanted, snapshot)
        if precision == "float16":
            data = in_float16(data, lambda probe, names: run(probe, x, names, check=False))
            largest_error = verify(data, x, wanted, snapshot, FLOAT16_TOLERANCE)
        if nms and spec:
            data = with_nms(data, score_threshold, iou_threshold if spec.nms else 1, spec.distance_exponent)
        file.write(data)
    return largest_error


class _Outputs(nnx.Module):
    def __init__(self, model: Model, spec: DetectorSpec | None) -> None:
        self.model = as_module(model)
        self.decode = None if spec is None else as_module(spec.decode)

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        raw = self.model(x)
        if self.decode is None and info_of(self.model).has_file_layout:
            raw = [y.transpose(0, 2, 3, 1) if y.ndim == 4 else y for y in raw]  # the export turns them back
        return jax.tree.leaves(raw if self.decode is None else self.decode(raw, x.shape[1:3]))


def _input_shape(given: Sequence[int] | None, own: Sequence[int] | None) -> tuple[int, ...]:
    shape = own if given is None else given
    if own is not None and isinstance(shape, Sequence) and len(shape) == 2:
        shape = (*shape, own[2])
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise JdlError(f"export_onnx: input_shape must be (height, width, channels), not {given!r}")
    shape = checks.per_axis("export_onnx", "input_shape", shape, 3)
    try:
        checks.image_shape("the input", shape)
    except JdlError as error:
        raise JdlError(f"export_onnx: {error}") from None
    return shape


def _trace(snapshot: Snapshot, shape: tuple[int, ...], dynamic_batch: bool) -> tuple[Plan, int | None]:
    """Traces a dynamic batch as a prime that divides no other length, so that it can be recognised in any shape."""
    plan = trace(snapshot, (1, *shape))
    if not dynamic_batch:
        return plan, None
    lengths = {length for value in plan.uses() for length in value.shape if length}
    primes = (n for n in itertools.count(3) if all(n % factor for factor in range(2, n)))
    batch = next(prime for prime in primes if all(length % prime for length in lengths))
    return trace(snapshot, (batch, *shape)), batch


def _random_images(batch: int, shape: tuple[int, ...], spec: DetectorSpec | None) -> np.ndarray:
    pixels = np.random.default_rng(0).random((batch, *shape))
    return (pixels if spec is None else (pixels - spec.mean) / spec.std).astype(np.float32)


def _metadata(
    outputs: str, spec: DetectorSpec | None, shape: Sequence[int], names: Sequence[str] | None
) -> dict[str, str]:
    """Returns what a program needs to prepare images and to suppress boxes as `jdl.detect` does."""
    facts: dict[str, object] = {"version": METADATA_VERSION, "outputs": outputs}
    facts |= conventions(spec) | {"input_shape": shape} if spec else {}
    return {"jdl": json.dumps(facts | ({"names": [*map(str, names)]} if names else {}))}
