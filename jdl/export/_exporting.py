"""Writes a model as a checked ONNX file."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from flax import nnx

from jdl._base import checks
from jdl._base.detector import DetectorSpec, conventions, info_of, require_spec
from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._base.files import PathLike, writing
from jdl._graph.tracing import AnyModel, Snapshot, trace
from jdl._modules.wrapping import as_module
from jdl.export._half_precision import in_float16
from jdl.export._suppression import with_nms
from jdl.export.file import check_destination, own_metadata, serialize
from jdl.export.translation import primes_beside, translated
from jdl.export.verification import FLOAT16_TOLERANCE, Verifier, check_form, random_images
from jdl.inference import Predictor

_EXTRAS = {"detect": (), "segment": ("coefficients", "prototypes"), "pose": ("keypoints",), "obb": ("xywhr",)}


def export_onnx(
    model: AnyModel,
    path: PathLike,
    *,
    outputs: str | None = None,
    dynamic_batch: bool = False,
    input_shape: Sequence[int] | None = None,
    detector_spec: DetectorSpec | None = None,
    nms: bool = False,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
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
            [N, K, classes], before any threshold or NMS. A task adds "coefficients" [N, K, M] and "prototypes"
            [N, h, w, M], or "keypoints" [N, K, P, 2 or 3], or "xywhr" [N, K, 5]. "raw" gives the arrays of
            `model(x)` as "output_0", "output_1" and so on, with maps in NCHW. None means boxes for a detector, and raw
            for the rest.
        dynamic_batch: let N be any number, instead of 1.
        input_shape: (height, width) or (height, width, channels); by default the model's own.
        detector_spec: how to decode boxes; by default the model's attribute of that name.
        nms: end the boxes with per-class NMS. The output is then "detections" [D, 7], whose rows hold the image's
            index, the class, the score and the box. Coefficients or keypoints follow in the same rows, and
            "prototypes" stays. ONNX has no NMS of rotated boxes.
        score_threshold: with `nms`, keep only the boxes with a higher score than this; by default the model's, or 0.25.
        iou_threshold: with `nms`, drop a box that overlaps a better one of its class by more than this; by default the
            model's, or 0.45. A head that needs no NMS suppresses boxes only if this is given.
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
        require_spec("export_onnx", model)
    if nms and spec:
        spec = _with_thresholds(spec, score_threshold, iou_threshold)
    if nms and outputs != "boxes":
        raise JdlError("export_onnx: NMS needs the boxes as outputs")
    precision = getattr(dtype, "__name__", str(dtype))
    checks.choice("export_onnx", "dtype", precision, ("float32", "float16"))
    shape = _input_shape(input_shape, spec.input_shape if spec else info.input_shape)
    for library in ("onnx", "onnxruntime"):
        require(library, "export")
    check_destination(path)

    decoded = spec if outputs == "boxes" else None
    module = nnx.clone(_Outputs(model, decoded))
    module.eval()
    module.set_attributes(rounds_output=True, raise_if_not_found=False)  # for a quantised model's convolutions
    with writing(path) as file:
        snapshot = Snapshot(module)
        plan = trace(snapshot, (1, *shape))
        names = (
            ["boxes", "scores", *_EXTRAS[decoded.task]]
            if decoded
            else [f"output_{n}" for n in range(len(plan.outputs))]
        )
        if len(names) != len(plan.outputs):
            raise JdlError(f"export_onnx: decode gives {len(plan.outputs)} arrays, but its task has {', '.join(names)}")
        if dynamic_batch:
            plan = trace(snapshot, (next(primes_beside(plan.uses())), *shape))
        x = random_images(2 if dynamic_batch else 1, shape, spec)
        facts = conventions(spec) | {"input_shape": shape} if spec else {}
        keeps_layout = decoded is not None or info.has_file_layout
        verifier = Verifier(module, x, keeps_layout)
        try:
            graph = translated(plan, names, dynamic_batch, keeps_layout)
            largest_error = verifier.check(graph)
            if precision == "float16":
                graph = in_float16(graph, verifier.run)
                largest_error = verifier.check(graph, FLOAT16_TOLERANCE)
            if nms and spec:
                check_form(graph := with_nms(graph, spec))
        except JdlError as error:
            raise JdlError(f"export_onnx: nothing was written, as {error}") from None
        file.write(serialize(graph.replace(metadata=own_metadata("detections" if nms else outputs, facts, info.names))))
    return largest_error


class _Outputs(nnx.Module):
    def __init__(self, model: AnyModel, spec: DetectorSpec | None) -> None:
        self.model = as_module(model)
        self.decode = None if spec is None else as_module(spec.decode)

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        raw = self.model(x)
        return jax.tree.leaves(raw if self.decode is None else self.decode(raw, x.shape[1:3]))


def _with_thresholds(spec: DetectorSpec, score: float | None, iou: float | None) -> DetectorSpec:
    """The file's metadata keeps them, so that jdl finds with it what its own NMS does."""
    if spec.task == "obb":
        raise JdlError("export_onnx: ONNX has no NMS of rotated boxes; export this model without NMS")
    suppresses = spec.nms or spec.class_agnostic or iou is not None
    score = next(each for each in (score, spec.score_threshold, 0.25) if each is not None)
    iou = next(each for each in (iou, spec.iou_threshold, 0.45) if each is not None)
    if isinstance(score, Mapping) or not (0 <= score <= 1 and 0 <= iou <= 1):
        raise JdlError("export_onnx: NMS needs thresholds from 0 to 1, which all classes share")
    return dataclasses.replace(spec, nms=suppresses, score_threshold=score, iou_threshold=iou)


def _input_shape(given: Sequence[int] | None, own: Sequence[int] | None) -> tuple[int, ...]:
    if (shape := own if given is None else given) is None:
        raise JdlError(
            "export_onnx: the model has no input shape of its own; give input_shape=(height, width, channels)"
        )
    if own is not None and isinstance(shape, Sequence) and len(shape) == 2:
        shape = (*shape, own[2])
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise JdlError(f"export_onnx: input_shape must be (height, width, channels), not {given!r}")
    shape = checks.per_axis("export_onnx", "input_shape", shape, 3)
    checks.image_shape("export_onnx: the input", shape)
    return shape
