import collections
import json

import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._tasks import task_named
from jdl.data import Dataset, Example
from jdl.evaluation import _plots, from_rows, report_on, to_rows, write_report
from jdl.evaluation._darknet import judge
from jdl.inference import instances_of
from tests.cli.running import run
from tests.evaluation.test_map import IMAGE, detector
from tests.support import REFERENCE, needs_reference

SIZE = IMAGE.shape[1::-1] * 2


def report_of(dataset, found):
    found, task = list(map(instances_of, found)), task_named("detect")
    images = [judge(at, found[at], each, task, IMAGE.shape[:2]) for at, each in enumerate(dataset.examples)]
    return report_on(dataset, from_rows(to_rows(images)), found.__getitem__, "detect")


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def plain_count(images, threshold):
    """Takes each image's truths (class, box) and detections (score, class, box). It uses nothing of jdl's.

    Returns (score, class, whether it is a hit) for each detection, and the confusion matrix.
    """
    judged, confusion = [], collections.Counter()
    for truths, detections in images:
        free, false = set(range(len(truths))), []
        for score, label, box in sorted((each for each in detections if each[0] > threshold), reverse=True):
            overlap, at = max([(iou(box, b), i) for i, (c, b) in enumerate(truths) if c == label], default=(0, None))
            judged.append((score, label, overlap > 0.5 and at in free))
            if judged[-1][2]:
                free.remove(at)
                confusion[label, label] += 1
            else:
                false.append((label, box))
        for label, box in false:
            overlap, at = max([(iou(box, truths[i][1]), i) for i in free if truths[i][0] != label], default=(0, None))
            confusion[truths[at][0] if overlap > 0.5 else None, label] += 1
            free -= {at} if overlap > 0.5 else set()
        confusion.update((truths[at][0], None) for at in free)
    return judged, dict(confusion)


def assert_is_best(point, judged, objects):
    """The point's counts are those above its threshold, and no other threshold has a better F1."""
    hit_scores = [score for score, _, hit in judged if hit]
    if not hit_scores:
        assert (point["threshold"], point["f1"], point["missed"]) == (None, 0, objects)
        return
    kept = [hit for score, _, hit in judged if score > point["threshold"]]
    hits = sum(kept)
    assert (point["hits"], point["false"], point["missed"]) == (hits, len(kept) - hits, objects - hits)
    precision, recall = hits / len(kept), hits / objects
    assert [point["precision"], point["recall"]] == [precision, recall]
    cuts = ([hit for score, _, hit in judged if score >= lowest] for lowest in hit_scores)
    best = max(2 * sum(cut) / (len(cut) + objects) for cut in cuts)
    assert [point["f1"], best] == pytest.approx([2 * precision * recall / (precision + recall)] * 2)


def assert_counts(result, images):
    judged, _ = plain_count(images, 0)
    labels = [label for truths, _ in images for label, _ in truths]
    assert_is_best(result["overall"], judged, len(labels))
    for label, point in enumerate(result["classes"]):
        assert_is_best(point, [each for each in judged if each[1] == label], labels.count(label))
    index = {each["name"]: label for label, each in enumerate(result["classes"])} | {None: None}
    confusion = {(index[each["truth"]], index[each["detected"]]): each["count"] for each in result["confusion"]}
    assert confusion == plain_count(images, result["overall"]["threshold"])[1]


@pytest.mark.exhaustive
@needs_reference
def test_the_counts_on_coco_equal_a_plain_count_of_what_jdl_detect_prints():
    model = [REFERENCE / "trained/yolo-fastest-1.1" / name for name in ("net.cfg", "net.weights")]
    folder = REFERENCE / "datasets/coco_val100"
    result = json.loads(run("eval", *model, folder / "val.txt", "--json").stdout)

    def detected(threshold):
        printed = run("detect", *model, folder / "images/val2017", "--json", "--threshold", threshold).stdout
        for line in map(json.loads, printed.splitlines()):
            with Image.open(line["image"]) as image:
                size = image.size * 2
            labels = folder / "labels/val2017" / line["image"].rpartition("/")[2].replace(".jpg", ".txt")
            rows = [map(float, row.split()) for row in labels.read_text().splitlines()]
            truths = [(int(c), (x - w / 2, y - h / 2, x + w / 2, y + h / 2)) for c, x, y, w, h in rows]
            found = line["detections"]
            yield truths, [(d["score"], d["class_id"], np.divide(d["box"], size).tolist()) for d in found]

    assert_counts(result, list(detected(0.005)))
    overall = result["overall"]
    hits = [hit for _, _, hit in plain_count(detected(overall["threshold"]), 0)[0]]
    assert (sum(hits) / len(hits), sum(hits) / 709) == (overall["precision"], overall["recall"])


@pytest.mark.parametrize("seed", range(4))
def test_the_counts_on_random_boxes_equal_a_plain_count(seed):
    random = np.random.default_rng(seed)
    examples, found, images = [], [], []
    for count in (0, 1, 5, 12, 12):
        corners = random.uniform(0, 0.6, (count, 2))
        boxes, labels = np.c_[corners, corners + random.uniform(0.2, 0.4, (count, 2))], random.integers(0, 3, count)
        near = np.r_[boxes, boxes, [[0.1, 0.2, 0.5, 0.4]]] + random.normal(0, 0.03, (2 * count + 1, 4))
        classes = np.r_[labels, random.integers(0, 4, count + 1)]
        scores = random.permutation(np.arange(1, 26, dtype=np.float32) / 26)[: len(near)]  # they tie between images
        order = np.argsort(-scores)
        examples.append(Example(IMAGE, boxes, labels))
        found.append(jdl.Detections(near[order] * SIZE, scores[order], classes[order]))
        truths = list(zip(labels.tolist(), boxes.tolist(), strict=True))
        images.append((truths, list(zip(scores.tolist(), classes.tolist(), near.tolist(), strict=True))))
    report = report_of(Dataset(examples, "abcd"), found)
    assert_counts(json.loads(jdl.evaluation.as_json(report.evaluation)), images)
    judged = [plain_count([image], report.threshold)[0] for image in images]
    errors = [len(rows) + len(each[0]) - 2 * sum(r[2] for r in rows) for rows, each in zip(judged, images, strict=True)]
    assert [each.errors for each in report.worst] == sorted(filter(None, errors), reverse=True)
    assert [errors[each.image.position] for each in report.worst] == [each.errors for each in report.worst]


@pytest.mark.parametrize(
    ("hit", "false", "threshold"),
    [(0.8, 0.4, 0.6), (0.5, 0.4999, 0.49995), (0.5, np.nextafter(np.float32(0.5), 0), 0.5 - 2**-25), (0.007, 0, 0.006)],
)
def test_the_threshold_is_short_and_parts_even_neighbouring_scores(hit, false, threshold):
    model = detector([(0, hit, 0, 0, 0.5, 0.5), (0, false, 0.6, 0.6, 1, 1)], 1)
    best = jdl.evaluate(model, Dataset([Example(IMAGE, [[0, 0, 0.5, 0.5]], [0])], ["a"])).overall
    assert best == (threshold, 1, 1, 1, 1, 0, 0)
    assert jdl.detect(model, IMAGE, score_threshold=best.threshold).confidence.tolist() == [np.float32(hit)]


def one_image(names):
    """A hit, an object that is taken for another class, a missed one, a false detection and an excused one."""
    boxes = [[0, 0.2, 0.2, 0.5], [0.3, 0.2, 0.5, 0.5], [0.6, 0.2, 0.8, 0.5]]
    example = Example(IMAGE, boxes, [0, 1, 1], ignored=[[0, 0.7, 0.2, 1]], ignored_labels=[0])
    xyxy = np.array([[0, 0.7, 0.2, 1], boxes[1], [0.5, 0.7, 0.9, 1], boxes[0]])
    found = jdl.Detections(xyxy * SIZE, np.array([0.9, 0.8, 0.7, 0.6], np.float32), np.array([0, 0, 1, 0]))
    return report_of(Dataset([example], names), [found])


def test_the_figures_show_the_counts_and_names_stay_text(tmp_path, monkeypatch):
    figures, png = [], _plots._png
    monkeypatch.setattr(_plots, "_png", lambda figure: figures.append(figure) or png(figure))
    report = one_image([r"$\oops{$", "_кот"])
    assert report.evaluation.confusion == {(0, 0): 1, (1, 0): 1, (1, None): 1, (None, 1): 1}
    write_report(report, tmp_path)
    legend = [text.get_text() for text in figures[0].axes[1].get_legend().get_texts()]
    assert legend[1:] == [r"$\oops{$: AP 0.500", "_кот: AP 0.000"]
    matrix = figures[1].axes[0]
    rows, columns = ([text.get_text() for text in axis.get_ticklabels()] for axis in (matrix.yaxis, matrix.xaxis))
    cells = {(rows[text.get_position()[1]], columns[text.get_position()[0]]) for text in matrix.texts}
    a, b = report.evaluation.names
    assert cells == {(a, a), (b, a), (b, "(not detected)"), ("(no object)", b)}

    sheet = np.asarray(Image.open(tmp_path / "worst.jpg"), int)

    def colour(panel, x, y):
        """That of a box's left edge."""
        pixel = sheet[68 + round(384 * y), 8 + 648 * panel + round(640 * x)]
        colours = {"wrong": (255, 149, 0), "right": (86, 200, 255), "ignored": (200, 200, 200), None: (0, 0, 0)}
        return min(colours, key=lambda name: np.abs(pixel - colours[name]).sum())

    places = [(0, 0.4), (0.3, 0.4), (0.6, 0.4), (0.5, 0.9), (0, 0.9)]
    assert [colour(0, *place) for place in places] == ["right", "wrong", "wrong", None, "ignored"]
    assert [colour(1, *place) for place in places] == ["right", "wrong", None, "wrong", "ignored"]


def test_a_model_that_finds_nothing_has_no_threshold_and_only_a_report_is_replaced(tmp_path):
    model, data = detector([(0, 0, 0, 0, 1, 1)], 1), Dataset([Example(IMAGE, [[0, 0, 1, 1]], [0])], ["a"])
    (tmp_path / "curves.png").write_text("mine")
    with pytest.raises(jdl.JdlError, match=r"curves\.png: is there already"):
        jdl.evaluate(model, data, out=tmp_path, on_picture=pytest.fail)
    with pytest.raises(jdl.JdlError, match=r"curves\.png: is a file"):
        jdl.evaluate(model, data, out=tmp_path / "curves.png/report", on_picture=pytest.fail)
    (tmp_path / "report.json").write_text(jdl.evaluation.as_json(one_image("ab").evaluation))
    lines = []
    result = jdl.evaluate(model, data, out=tmp_path, log=lines.append)
    assert (result.overall.threshold, result.confusion) == (None, {(0, None): 1})
    assert lines[0] == f"Replacing the report in {tmp_path}" and Image.open(tmp_path / "curves.png").format == "PNG"
