"""Times a segmentation model from a JPEG to masks in the image's pixels, beside ONNX Runtime with NumPy and OpenCV.

MODEL is a float32 .onnx file in the layout of YOLOv8-seg and YOLO11-seg. The peer does what its users write: OpenCV
reads, resizes and does NMS, and NumPy decodes the cells above the threshold and combines the prototypes. Both sides
end with a boolean mask of the whole image for each object, and must agree before anything is timed.
"""

import functools
import importlib.util
from pathlib import Path

import click
import cv2
import jax
import numpy as np
import with_runtimes
from job_benchmark import as_input
from measuring import THREADS, Runners, environment, median_ms

import jdl
from jdl._images.resizing import placement
from jdl.cli._terminal import table

_IOU_THRESHOLD = 0.7


def masks_with_numpy(network: with_runtimes.Runner, image: str, spec: jdl.DetectorSpec, threshold: float) -> np.ndarray:
    """Returns bool [D, H, W], with the best object first."""
    pixels = np.asarray(cv2.imread(image))
    height, width = pixels.shape[:2]
    [cells], [prototypes] = network(as_input(pixels, spec))
    count = len(prototypes)
    cells = cells[:, cells[4:-count].max(0) > threshold].T
    scores = cells[:, 4:-count]
    boxes = np.c_[cells[:, :2] - cells[:, 2:4] / 2, cells[:, 2:4]]
    kept = cv2.dnn.NMSBoxesBatched(
        boxes.tolist(), scores.max(1).tolist(), scores.argmax(1).tolist(), threshold, _IOU_THRESHOLD
    )
    top, left, tall, wide = placement((height, width), spec.input_shape[:2], spec.letterbox)
    stride = spec.input_shape[0] / prototypes.shape[1]
    rows, columns = (slice(round(a / stride), round((a + b) / stride)) for a, b in ((top, tall), (left, wide)))
    # This favours the peer: after the usual matrix product, BLAS's threads would spin and slow its next run.
    logits = np.einsum("dm,mhw->dhw", cells[list(kept), -count:], prototypes[:, rows, columns])
    corners = np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]][list(kept)] - [left, top] * 2
    masks = np.zeros((len(kept), height, width), bool)
    for mask, each, box in zip(masks, logits, corners * ([width / wide, height / tall] * 2), strict=True):
        x1, y1, x2, y2 = np.ceil(box).clip(0).astype(int)
        mask[y1:y2, x1:x2] = cv2.resize(each, (width, height))[y1:y2, x1:x2] > 0
    return masks


def check_agreement(ours: np.ndarray, theirs: np.ndarray) -> None:
    """Objects near the threshold may differ, since the two resize the image differently."""
    if not ours.any():
        raise jdl.JdlError("the model finds nothing in this image, so no masks would be timed; lower --threshold")
    overlap = (ours.any(0) & theirs.any(0)).sum() / (ours.any(0) | theirs.any(0)).sum()
    if overlap < 0.9 or abs(len(ours) - len(theirs)) > 1 + len(ours) / 5:
        raise jdl.JdlError(f"jdl finds {len(ours)} masks and its peer {len(theirs)}, with an IoU of {overlap:.2f}")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("image", type=click.Path(exists=True, dir_okay=False))
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--threshold", type=click.FloatRange(0, 1), default=0.25, help="The lowest score that is kept.")
@click.option("--rounds", type=click.IntRange(1), default=5, help="Number of turns for each runtime.")
@click.option("--seconds", type=click.FloatRange(0), default=0.5, help="Length of each runtime's turn.")
def main(image: str, model: Path, threshold: float, rounds: int, seconds: float) -> None:
    jax.config.update("jax_platforms", "cpu")
    predictor = jdl.for_inference(jdl.load(model))
    spec = predictor.detector_spec
    if spec is None or spec.task != "segment" or not spec.nms:
        raise jdl.JdlError(f"{model}: is not a segmentation model in the layout of YOLOv8-seg and YOLO11-seg")
    runners: Runners = {
        "jdl": lambda: jdl.detect(predictor, image, score_threshold=threshold, iou_threshold=_IOU_THRESHOLD).mask
    }
    ours = np.asarray(runners["jdl"]())
    for name, module, start in with_runtimes.OF_ONNX:
        if importlib.util.find_spec(module):
            runners[name] = functools.partial(masks_with_numpy, start(model, THREADS), image, spec, threshold)
            check_agreement(ours, np.asarray(runners[name]()))
    times = median_ms(runners, rounds, seconds)
    setting = environment() | {"threads": THREADS, "objects": len(ours)}
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    rows = [(name, f"{ms:.1f}", f"{times['jdl'] / ms:.2f}") for name, ms in times.items()]
    print(table(["runtime", "ms", "jdl / this"], rows, "lrr"))


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
