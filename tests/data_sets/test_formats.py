"""One small data set, written in every layout, must always be read as the same."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

import jdl
from tests.support import REFERENCE, assert_close, needs_reference

NAMES = ["cat", "dög", "no"]
# For each split and image of 80x40, rows of (class, x1, y1, x2, y2) in pixels. Only val has the last class.
TRUTH = {
    "train": {"a b": [(1, 8, 4, 40, 30), (0, 0, 10, 80, 40)], "b.1": [], "c": [(0, 20, 20, 30, 24)]},
    "val": {"d": [(2, 10, 0, 50, 20)]},
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def image(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (80, 40)).save(path, **options)


def yolo_text(rows):
    return "".join(f"{c} {(a + x) / 160} {(b + y) / 80} {(x - a) / 80} {(y - b) / 40}\n" for c, a, b, x, y in rows)


def voc_text(rows, size=(80, 40), extra=""):
    objects = "".join(
        f"<object><name>{NAMES[c]}</name>{extra}<part><name>head</name></part><bndbox><xmin>{a + 1}</xmin>"
        f"<ymin>{b + 1}</ymin><xmax>{x}</xmax><ymax>{y}.0</ymax></bndbox></object>\n"
        for c, a, b, x, y in rows
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>"


def coco_content(split):
    return {
        "images": [{"id": i, "file_name": f"{s}.jpg", "width": 80, "height": 40} for i, s in enumerate(TRUTH[split])],
        "categories": [{"id": 10 * c + 1, "name": NAMES[c]} for c in (2, 0, 1)],
        "annotations": [
            {"image_id": i, "category_id": 10 * c + 1, "bbox": [a, b, x - a, y - b]}
            for i, rows in enumerate(TRUTH[split].values())
            for c, a, b, x, y in rows
        ],
    }


def fill(root, images, labels=None, text=yolo_text):
    for split, examples in TRUTH.items():
        for stem, rows in examples.items():
            image(root / images.format(split=split, stem=stem))
            if labels:
                write(root / labels.format(split=split, stem=stem), text(rows))


def yolo_folders(root):
    fill(root, "images/{split}/{stem}.jpg", "labels/{split}/{stem}.txt")
    write(root / "classes.txt", "\n".join(NAMES))
    write(root / "images/train/._a b.jpg", "macOS")
    return root


def roboflow_yaml(root):
    fill(root, "{split}/images/{stem}.JPG", "{split}/labels/{stem}.txt")
    (root / "val").rename(root / "valid")
    write(root / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest:\nnc: 3\nnames: [cat, dög, no]")
    return root


def ultralytics_yaml(root):
    fill(root, "pets/images/{split}/{stem}.png", "pets/labels/{split}/{stem}.txt")
    text = "path: /elsewhere/pets\ntrain: [images/train]\nval: images/val\nnames:\n  0: cat\n  1: dög\n  2: no"
    write(root / "pets.yml", text)
    return root / "pets.yml"


def darknet(root, line="data/obj/{}.jpg\n", encoding="utf-8"):
    fill(root, "data/obj/{stem}.jpg", "data/obj/{stem}.txt")
    for split in TRUTH:
        write(root / f"data/{split}.txt", "".join(map(line.format, TRUTH[split])).encode(encoding))
    write(root / "data/obj.names", "\r\n".join(NAMES).encode(encoding))
    keys = "classes= 3\r\ntrain  = data\\train.txt\r\n#valid = x\r\nvalid = data/val.txt\r\nnames = data/obj.names\r\n"
    write(root / "data/obj.data", keys.encode(encoding))
    return root / "data/obj.data"


def darknet_from_windows(root):
    return darknet(root, '"C:\\Users\\Zoë\\Data\\OBJ\\{}.JPG"\r\n\r\n', "utf-16")


def voc(root):
    fill(root / "VOC2007", "JPEGImages/{stem}.jpg", "Annotations/{stem}.xml", voc_text)
    for split in TRUTH:
        write(root / f"VOC2007/ImageSets/Main/{split}.txt", "\r\n".join(TRUTH[split]))
    write(root / "VOC2007/ImageSets/Main/cat_train.txt", "c 1")
    return root


def voc_by_split(root):
    fill(root, "{split}/{stem}.jpg", "{split}/{stem}.xml", lambda rows: voc_text(rows).encode("utf-16"))
    return root


def coco(root):
    fill(root, "{split}2017/{stem}.jpg")
    for split in TRUTH:
        for kind in ("instances", "person_keypoints"):
            write(root / f"annotations/{kind}_{split}2017.json", json.dumps(coco_content(split)))
    return root


def coco_by_split(root):
    fill(root, "{split}/{stem}.jpg")
    for split in TRUTH:
        write(root / split / "_annotations.coco.json", json.dumps(coco_content(split)).encode("utf-8-sig"))
    return root


LAYOUTS = [yolo_folders, roboflow_yaml, ultralytics_yaml, darknet, darknet_from_windows]
LAYOUTS += [voc, voc_by_split, coco, coco_by_split]


def rows_of(dataset):
    return [np.c_[each.labels, each.boxes * (80, 40, 80, 40)] for each in dataset.examples]


def assert_truth(dataset, split):
    assert [each.image.stem for each in dataset.examples] == list(TRUTH[split])
    for got, want in zip(rows_of(dataset), TRUTH[split].values(), strict=True):
        assert_close(got, np.reshape(want, (-1, 5)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_data(layout, tmp_path):
    path = layout(tmp_path)
    assert jdl.data.splits(path) == ["train", "val"]
    for split, spelling in [("train", "train"), ("val", "valid")]:
        dataset = jdl.data.load(path, spelling)
        assert list(dataset.names) == NAMES
        assert_truth(dataset, split)
    assert jdl.data.load(path, "val", names=["no", "cow", "dög", "cat"]).examples[0].labels == [0]
    assert_truth(jdl.data.load(path, "train", names=["cat ", "do\u0308g"]), "train")
    with pytest.raises(jdl.DataError, match=r"(line \d|annotations\[0\]): unknown class 'dög'; did you mean 'dögs'"):
        jdl.data.load(path, "train", names=["cat", "dögs"])


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        (darknet, "data/val.txt"),
        (yolo_folders, "images/val"),
        (voc, "VOC2007/ImageSets/Main/val.txt"),
        (coco, "annotations/instances_val2017.json"),
    ],
)
def test_one_split_can_be_named_by_its_path(layout, part, tmp_path):
    layout(tmp_path)
    dataset = jdl.data.load(tmp_path / part)
    assert list(dataset.names) == NAMES
    assert_truth(dataset, "val")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff2\t0.375\t.25\t5e-1\t0.5\r\n\r\n",
        "2.0 0,375 0,25 0,5 0,5",
        "2,0.375,0.25,0.5,0.5",
        "2, 0.375, 0.25, 0.5, 0.5 # a comment",
    ],
)
def test_label_lines_as_people_write_them(text, tmp_path):
    write(yolo_folders(tmp_path) / "labels/val/d.txt", text)
    assert_truth(jdl.data.load(tmp_path, "val"), "val")


def messages(error):
    return "\n".join([str(error.value), *getattr(error.value, "__notes__", [])])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 40 20 10 10", "these look like pixels"),
        ("3 .5 .5 .1 .1", "unknown class 3; the 3 classes are numbered from 0 to 2"),
        ("-1 .5 .5 .1 .1", "the class must be a whole number"),
        ("cat .5 .5 .1 .1", "expected the five numbers"),
        ("0 .5 .5 nan .1", "expected the five numbers"),
        ("0 .1 .1 .2 .1 .2 .2 .3", "expected the five numbers .* outline"),
        ("0 .5 .5 -.1 .1", "the box has a negative width"),
        ("0 1.5 .5 .1 .1", "the box lies outside the image"),
    ],
)
def test_a_faulty_label_is_named_by_file_and_line(line, message, tmp_path):
    write(yolo_folders(tmp_path) / "labels/train/c.txt", f"0 .5 .5 .2 .2\n\n{line}")
    with pytest.raises(jdl.DataError, match=f"c.txt, line 3: {message}"):
        jdl.data.load(tmp_path, "train")
    with pytest.warns(jdl.JdlWarning, match="left out: .*c.txt, line 3"):
        assert len(jdl.data.load(tmp_path, "train", skip_bad=True)) == 2


def test_what_has_one_cure_is_cured_with_a_warning(tmp_path):
    write(yolo_folders(tmp_path) / "labels/train/c.txt", "0 .5 .5 0 .2\n1 .9 .5 .4 .5\n1 .9 .5 .4 .5")
    (tmp_path / "labels/train/b.1.txt").unlink()
    with pytest.warns(jdl.JdlWarning) as caught:
        dataset = jdl.data.load(tmp_path, "train")
    wanted = ["b.1.jpg: has no file of labels", "line 1: the box has no area", "line 2: the box reaches", "3: repeats"]
    assert all(text in "\n".join(str(each.message) for each in caught) for text in wanted)
    assert_close(np.concatenate(rows_of(dataset)[1:]), [[1, 56, 10, 80, 30]])


def test_missing_and_damaged_images(tmp_path):
    path = darknet(tmp_path)
    (tmp_path / "data/obj/c.jpg").unlink()
    damaged = tmp_path / "data/obj/a b.jpg"
    write(damaged, damaged.read_bytes()[:-30])
    with pytest.raises(jdl.DataError) as error:
        jdl.data.load(path, "train")
    assert "train.txt, line 3: cannot find the image 'data/obj/c.jpg'" in messages(error)
    assert "a b.jpg: the image is damaged" in messages(error)


def test_many_faults_are_abridged(tmp_path):
    write(yolo_folders(tmp_path) / "labels/val/d.txt", "9 .5 .5 .1 .1\n" * 500)
    with pytest.raises(jdl.DataError) as error:
        jdl.data.load(tmp_path, "val")
    assert "and 480 more" in messages(error).splitlines()[20]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "cat">]><annotation>&e;</annotation>', "d.xml: declares or refers to XML entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "a b.xml">]><annotation>&e;</annotation>', "XML entities"),
        ("<annotation>\n<object></annotation>", "d.xml, line 2: is not valid XML"),
        ("<annotation>\n\n<object><name>cat</name></object></annotation>", "d.xml, line 3: an <object> needs"),
        (voc_text([(0, 1, 1, 9, 9)], size=(40, 80)), "is for an image of 40x80, but .* is 80x40"),
    ],
)
def test_faulty_xml(text, message, tmp_path):
    write(voc(tmp_path) / "VOC2007/Annotations/d.xml", text)
    with pytest.raises(jdl.DataError, match=message):
        jdl.data.load(tmp_path, "val")


def test_voc_sizes_and_difficult_objects(tmp_path):
    path = voc(tmp_path) / "VOC2007/Annotations/d.xml"
    write(path, voc_text(TRUTH["val"]["d"], size=(0, 0), extra="<difficult>1</difficult>"))
    [example] = jdl.data.load(tmp_path, "val").examples
    assert (len(example.labels), example.ignored_labels.tolist()) == (0, [2])
    assert_close(example.ignored, [[1 / 8, 0, 5 / 8, 1 / 2]])
    write(path, voc_text([(2, 20, 0, 100, 40)], size=(160, 80)))
    with pytest.warns(jdl.JdlWarning, match="scaled to fit"):
        assert_truth(jdl.data.load(tmp_path, "val"), "val")


def test_a_label_file_is_not_taken_for_a_list(tmp_path):
    image(tmp_path / "test1.jpg")
    write(tmp_path / "test1.txt", "0 .5 .5 .5 .5")
    assert_close(jdl.data.load(tmp_path).examples[0].boxes, [[0.25, 0.25, 0.75, 0.75]])


def test_boxes_belong_to_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image(tmp_path / "a.jpg", exif=exif)
    write(tmp_path / "a.xml", voc_text([(0, 10, 20, 20, 80)], size=(40, 80)))
    assert_close(jdl.data.load(tmp_path).examples[0].boxes, [[0.25, 0.25, 0.5, 1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, r"annotations\[0\]: bbox must be"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "these look like fractions"),
        ({"category_id": 5}, "no category has the id 5"),
        ({"image_id": 5}, "no image has the id 5"),
        ({"image_id": [0]}, "needs image_id and category_id"),
    ],
)
def test_faulty_json(change, message, tmp_path):
    content = coco_content("val")
    content["annotations"][0] |= change
    write(coco_by_split(tmp_path) / "val/_annotations.coco.json", json.dumps(content))
    with pytest.raises(jdl.DataError, match=message):
        jdl.data.load(tmp_path, "val")


def test_a_class_is_never_matched_by_its_place_alone(tmp_path):
    with pytest.raises(jdl.DataError, match="unknown class 'dög'"):
        jdl.data.load(coco(tmp_path), "train", names=["cat", "hound", "no"])


@pytest.mark.parametrize(
    ("names", "known", "indices"),
    [
        (["tvmonitor", "person", "sofa", "yak"], ["couch", "person", "tv"], [2, 1, 0, None]),
        (["tv", "dining table", "hair drier"], ["hair_drier", "diningtable", "tvmonitor"], [2, 1, 0]),
        (["sofa", "couch"], ["couch"], [None, 0]),
        (["sofa"], ["couch", "sofa"], [1]),
    ],
)
def test_darknets_spellings_match_cocos(names, known, indices):
    assert jdl.data.match_classes(names, known) == indices


def test_what_is_no_data_set(tmp_path):
    for path, message in [(tmp_path / "gone", "no such file"), (tmp_path, "is not a data set that jdl knows")]:
        with pytest.raises(jdl.DataError, match=message):
            jdl.data.load(path)
    for split, message in [(None, "say which split to read: train, val"), ("test", "has no split 'test'")]:
        with pytest.raises(jdl.DataError, match=message):
            jdl.data.load(yolo_folders(tmp_path), split)
    (tmp_path / "labels/val/d.txt").unlink()
    with pytest.raises(jdl.DataError, match="none of its images has a file of labels"):
        jdl.data.load(tmp_path, "val")


@pytest.mark.parametrize(("boxes", "labels"), [([[0, 0, 9, 9]], [0]), ([[0, 0, 1, 1]], [0.5]), ([0, 0, 1, 1], [0])])
def test_examples_of_ones_own_are_checked(boxes, labels):
    with pytest.raises(jdl.DataError, match="Example: "):
        jdl.data.Example(np.zeros((4, 4), np.uint8), boxes, labels)


@needs_reference
def test_bccd():
    with warnings.catch_warnings(record=True, action="always") as caught:
        dataset = jdl.data.load(REFERENCE / "datasets/bccd", "val")
    assert [str(each.message).split("/")[-1] for each in caught] == [
        "BloodImage_00338.xml, line 158: the box has no area, and is skipped"
    ]
    counts = np.bincount(np.concatenate([each.labels for each in dataset.examples]))
    assert dict(zip(dataset.names, counts, strict=True)) == {"Platelets": 83, "RBC": 967, "WBC": 87}
