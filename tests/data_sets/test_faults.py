"""Data sets as labelling tools write them, where a reader that guesses goes wrong without a word."""

import json
import shutil

import numpy as np
import pytest

import jdl
from tests.data_sets.test_formats import coco_content, image, voc_text, write
from tests.support import FAULTS, assert_close

SHAPES = ("circle", "square", "triangle")


@pytest.fixture(scope="module")
def demo():
    return jdl.for_inference(jdl.load("demo"))


def copied(name, tmp_path):
    return shutil.copytree(FAULTS / name, tmp_path / "copy")


def labels_of(dataset):
    return [example.labels.tolist() for example in dataset.examples]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", None),
        ("data.yaml", "Train: images/train\nVAL: images/validation\nNames: [circle, square, triangle]"),
        ("data.yaml", "training: images/train\nval:\nValid: images/validation\nnames: [circle, square, triangle]"),
        ("shapes.data", "classes=3\nTRAIN = images/train\nValidation = images/validation"),
    ],
)
def test_every_spelling_of_the_validation_key(name, text, demo, tmp_path):
    root = copied("validation-key-ignored/a", tmp_path)
    if text:
        write(root / name, text)
    assert [each.image.name for each in jdl.data.load(root, "val").examples] == ["validation0.jpg"]
    result = jdl.evaluate(demo, root)
    assert (result.pictures, result.objects, result.map50) == (1, (1, 2, 1), 1)


def test_keys_that_are_misspelt_or_given_twice(demo, tmp_path):
    root = copied("validation-key-ignored/a", tmp_path)
    write(root / "data.yaml", "train: images/train\nvaild: images/validation\nnames: [circle, square, triangle]")
    with pytest.raises(jdl.DataError, match="line 2: unknown key 'vaild'; did you mean 'valid'"):
        jdl.evaluate(demo, root)
    write(root / "data.yaml", "train: images/train\neval: coco\nnames: [circle, square, triangle]")
    with pytest.raises(jdl.DataError, match=r"has no validation or test split.* --split train"):
        jdl.evaluate(demo, root)
    assert jdl.evaluate(demo, root, split="train").pictures == 2
    for text, message in [
        ("val: images/train\nvalid: images/validation\nnames: [a]", "line 2: 'valid' is given again"),
        ("val: images/train\nnames:\n  0: a\n  0: b", "line 2: names gives one number twice"),
    ]:
        write(root / "data.yaml", text)
        with pytest.raises(jdl.DataError, match=message):
            jdl.data.load(root, "val")


def test_an_empty_parent_category_is_no_class(tmp_path):
    dataset = jdl.data.load(FAULTS / "roboflow-parent-category/a")
    assert (dataset.names, labels_of(dataset)) == (SHAPES, [[0, 2, 1, 0]])
    content = coco_content("val")  # as COCO's "person" is its own parent, and may be absent from a split
    content["categories"] = [each | {"supercategory": "cat"} for each in content["categories"]]
    write(tmp_path / "coco.json", json.dumps(content))
    image(tmp_path / "d.jpg")
    assert jdl.data.load(tmp_path).names == ("cat", "dög", "no")


@pytest.mark.parametrize("layout", ["images/val", "val/images"])
def test_each_folder_of_labels_counts_by_its_own_list(layout, demo, tmp_path):
    root = copied("class-lists-differ/a", tmp_path)
    if layout == "val/images":
        for kind, split in np.ndindex(2, 2):
            kind, split = ("images", "labels")[kind], ("train", "val")[split]
            shutil.move(root / kind / split, root / split / kind)
    dataset = jdl.data.load(root, "val")
    assert (dataset.names, labels_of(dataset)) == (SHAPES, [[1, 2, 0, 1]])
    assert jdl.evaluate(demo, root).map50 == 1


def test_lists_of_classes_that_disagree_are_named(tmp_path):
    root = copied("class-lists-differ/a", tmp_path)
    write(root / "labels/val/classes.txt", "square\nstar\ncircle")
    with pytest.raises(jdl.DataError, match=r"val/classes.txt and .*train/classes.txt name different classes"):
        jdl.data.load(root, "val")
    write(root / "data.yaml", "val: images/val\nnames: [circle, square, triangle]")
    with pytest.raises(jdl.DataError, match=r"val/classes.txt: has 'square' as class 0, but .*data.yaml.* as class 1"):
        jdl.data.load(root)
    write(root / "labels/val/classes.txt", "disc\nsquare\nwedge")
    with pytest.warns(jdl.JdlWarning, match=r"val/classes.txt: has other names .*data.yaml"):
        assert labels_of(jdl.data.load(root)) == [[0, 1, 2, 0]]
    write(root / "data.yaml", "val: images/val\nnc: 4")
    with pytest.raises(jdl.DataError, match=r"says 4 classes, but .*val/classes.txt names 3"):
        jdl.data.load(root)


def finder(classes, names=None):
    """Finds the dice's box, as class 2."""
    found = np.float32([[[0.25, 0.25, 0.75, 0.75]]]), np.eye(classes, dtype=np.float32)[None, 2:3]
    spec = jdl.DetectorSpec(input_shape=(4, 4, 1), decode=lambda *_: found)
    return jdl.for_inference(lambda x: x, detector_spec=spec, names=names)


def test_names_that_are_digits_are_matched_as_names(tmp_path):
    data, names = FAULTS / "digit-names/a/data", jdl.darknet.read_names(FAULTS / "digit-names/a/digits.names")
    assert labels_of(jdl.data.load(data, names=names)) == [[1], [2], [3]]
    result = jdl.evaluate(finder(4, names), data)
    assert result.objects == (0, 1, 1, 1) and [ap > 0 for ap in result.ap50] == [False, False, True, False]

    image(tmp_path / "a.jpg")
    write(tmp_path / "a.txt", "1 .5 .5 .5 .5")
    assert labels_of(jdl.data.load(tmp_path, names=["1", "0"])) == [[1]]  # no file names its classes
    write(tmp_path / "classes.txt", "0\n1")
    assert labels_of(jdl.data.load(tmp_path, names=["1", "0"])) == [[0]]
    assert labels_of(jdl.data.load(tmp_path, names=["cat", "dog"])) == [[1]]


def test_an_order_of_classes_that_no_file_gives_is_not_guessed():
    model, data = jdl.load("demo"), FAULTS / "voc-order-guessed/a"
    model.class_names = None
    predictor = jdl.for_inference(model)
    for given in (data, jdl.data.load(data)):
        with pytest.raises(jdl.DataError, match=r"order of its classes \(box, round, wedge\).* --names"):
            jdl.evaluate(predictor, given)
    names = jdl.darknet.read_names(FAULTS / "voc-order-guessed/model.names")
    assert jdl.evaluate(predictor, data, names=names).map50 == 1


def test_a_turned_box_gives_its_bounds(tmp_path):
    assert_close(jdl.data.load(FAULTS / "rotated-boxes/a").examples[0].boxes, [[28 / 64, 4 / 48, 36 / 64, 44 / 48]])
    image(tmp_path / "a.jpg")
    turn = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
    write(tmp_path / "a.xml", voc_text([(0, 30, 15, 50, 25)], extra=turn))
    corners = np.array([10 + 5j, 10 - 5j, -10 + 5j, -10 - 5j]) * np.exp(1j * np.pi / 6) + (40 + 20j)
    want = [corners.real.min() / 80, corners.imag.min() / 40, corners.real.max() / 80, corners.imag.max() / 40]
    assert_close(jdl.data.load(tmp_path).examples[0].boxes, [want])


def test_images_that_share_a_stem(tmp_path):
    root = copied("voc-same-stem/a", tmp_path)
    with pytest.warns(jdl.JdlWarning, match=r"a\.png: is left out"):
        [example] = jdl.data.load(root).examples
    assert (example.image.name, example.boxes.tolist()) == ("a.jpg", [[0.25, 0.25, 0.75, 0.75]])
    write(root / "Annotations/a.xml", voc_text([]))
    with pytest.raises(jdl.DataError, match=r"could mean any of .*a\.jpg, .*a\.png"):
        jdl.data.load(root)
    write(root / "JPEGImages/a.txt", "0 .5 .5 .5 .5")
    with pytest.raises(jdl.DataError, match=r"a\.txt could belong to any of"):
        jdl.data.load(root / "JPEGImages")


def test_label_studios_notes_are_not_taken_for_coco():
    dataset = jdl.data.load(FAULTS / "label-studio-yolo/a")
    assert (dataset.names, labels_of(dataset)) == (("nut", "bolt"), [[1]])


def test_outlines_keypoints_and_a_sixth_column(tmp_path):
    def box(path):
        return jdl.data.load(path).examples[0].boxes.tolist()

    want = [[0.25, 0.25, 0.75, 0.75]]
    assert box(FAULTS / "polygon-lines/a") == want
    with pytest.warns(jdl.JdlWarning, match=r"a\.txt, line 1: has a sixth column"):
        assert box(FAULTS / "polygon-lines/b") == want
    image(tmp_path / "a.jpg")
    write(tmp_path / "a.txt", "0 .5 .5 .5 .5 .3 .4 2 0 0 0")
    assert box(tmp_path) == want
    write(tmp_path / "a.txt", "0 .5 .5 .5 .5 .3 .4 .6 .6")
    with pytest.raises(jdl.DataError, match="may be outlines or boxes with keypoints"):
        box(tmp_path)
    write(tmp_path / "data.yaml", "train: .\nkpt_shape: null\nnames: [a]")
    assert_close(box(tmp_path), [[0.3, 0.4, 0.6, 0.6]])
    write(tmp_path / "data.yaml", "train: .\nkpt_shape: [2, 2]\nnames: [a]")
    assert box(tmp_path) == want


def test_files_that_are_passed_over_are_counted(tmp_path):
    root = copied("files-skipped-silently/a", tmp_path)
    passed_over = pytest.warns(jdl.JdlWarning, match=r"passed over 3 files .*: b\.txt, c\.txt, b\.heic")
    with passed_over, pytest.raises(jdl.DataError, match=r"b\.heic: has labels, but is in no format that jdl reads"):
        jdl.data.load(root)
    root = copied("class-lists-differ/a", tmp_path / "other")
    image(root / "images/holdout/a.jpg")
    with pytest.warns(jdl.JdlWarning, match="holdout: its images belong to no split"):
        jdl.data.load(root, "val")


def test_images_are_found_at_any_depth_and_a_loop_of_links_ends(tmp_path):
    for kind, name in (("images", "a.jpg"), ("labels", "a.txt")):
        (tmp_path / kind / "1/2/3/4/5/6").mkdir(parents=True)
        write(tmp_path / kind / "1/2/3/4/5/6" / name, "")
    image(tmp_path / "images/1/2/3/4/5/6/a.jpg")
    (tmp_path / "images/1/up").symlink_to(tmp_path / "images")
    assert len(jdl.data.load(tmp_path)) == 1


@pytest.mark.parametrize("encoding", ["gbk", "utf-8"])
def test_xml_that_declares_a_code_page(encoding, tmp_path):
    image(tmp_path / "a.jpg")
    text = "<?xml version='1.0' encoding='GBK'?>" + voc_text([(0, 1, 1, 9, 9)]).replace("cat", "狗")
    write(tmp_path / "a.xml", text.encode(encoding))
    assert jdl.data.load(tmp_path).names == ("狗",)


LEGACY_FILES = {
    "a.xml": voc_text([(0, 1, 1, 9, 9)], extra="<note>дом</note>"),
    "data.yaml": "# дом\ntrain: .\nnames: [cat]",
    "coco.json": '{"info": "дом", "images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], '
    '"categories": [{"id": 1, "name": "cat"}]}',
}


@pytest.mark.parametrize("name", LEGACY_FILES)
def test_a_legacy_code_page_matters_only_in_a_class_name(name, tmp_path):
    image(tmp_path / "a.jpg")
    write(tmp_path / "a.txt", "0 .5 .5 .5 .5 # дом".encode("cp1251"))
    write(tmp_path / name, LEGACY_FILES[name].encode("cp1251"))
    assert jdl.data.load(tmp_path).names == ("cat",)
    write(
        tmp_path / name,
        LEGACY_FILES[name].replace('"cat"', '"кот"').replace("[cat", "[кот").replace(">cat", ">кот").encode("cp1251"),
    )
    with pytest.raises(jdl.DataError, match=rf"{name}, (line|categories).*'\?\?\?' is not Unicode; save .* UTF-8"):
        jdl.data.load(tmp_path)


def tiny(folder, *lines):
    image(folder / "images/a.jpg")
    write(folder / "labels/a.txt", "\n".join(lines))


@pytest.mark.parametrize("place", ["labels", "images", "."])
def test_lists_of_classes_count_where_a_yaml_gives_only_their_number(place, tmp_path):
    for split, names in {"train": "nut\nbolt", "val": "bolt\nnut"}.items():
        tiny(tmp_path / split, "0 .5 .5 .5 .5")
        write(tmp_path / split / place / "classes.txt", names)
    write(tmp_path / "data.yaml", "train: train/images\nval: val/images\nnc: 2")
    dataset = jdl.data.load(tmp_path, "val")
    assert (dataset.names, labels_of(dataset)) == (("nut", "bolt"), [[1]])


def test_files_and_keys_that_are_not_needed_stop_nothing(tmp_path):
    tiny(tmp_path, "0 .5 .5 .5 .5")
    image(tmp_path / "images/names.jpg")
    write(tmp_path / "labels/names.txt", "1 .5 .5 .5 .5")
    text = "train: images\ntraining:\n  epochs: 3\nvalidation: true\nTrain: ./images/\nnames: [nut, bolt]"
    write(tmp_path / "data.yaml", text)
    assert labels_of(jdl.data.load(tmp_path)) == [[0], [1]]
    write(tmp_path / "labels/classes.txt", "")
    with pytest.warns(jdl.JdlWarning, match="its list of classes is not read"):
        assert labels_of(jdl.data.load(tmp_path)) == [[0], [1]]


@pytest.mark.filterwarnings("ignore:.*a score and a track")
@pytest.mark.parametrize("rest", ["0.9 17", "0.4 0.45 1 0.55 0.5 1", "0.4 0.45 1 0 0 0"])
def test_a_track_and_keypoints_with_plain_flags_are_no_outline(rest, tmp_path):
    tiny(tmp_path, f"0 .5 .5 .4 .2 {rest}")
    assert_close(jdl.data.load(tmp_path).examples[0].boxes, [[0.3, 0.4, 0.7, 0.6]])


def test_a_folder_that_is_no_split_is_counted(tmp_path):
    for split in ("train", "dev"):
        tiny(tmp_path / split, "0 .5 .5 .5 .5")
    with pytest.warns(jdl.JdlWarning, match="dev: its images belong to no split"):
        jdl.data.load(tmp_path)


def test_voc_boxes_never_land_on_another_image(tmp_path):
    image(tmp_path / "JPEGImages/a.jpg")
    text = voc_text([(0, 10, 10, 30, 30)]).replace("<size>", "<filename>a.jpg</filename><size>")
    for stem in "ab":
        write(tmp_path / f"Annotations/{stem}.xml", text)
    with pytest.raises(jdl.DataError, match=r"b\.xml: has no image of its own name, and its <filename> a\.jpg"):
        jdl.data.load(tmp_path)
    write(tmp_path / "ImageSets/Main/val.txt", "holdout/a")
    with pytest.raises(jdl.DataError, match="has no folder 'holdout'"):
        jdl.data.load(tmp_path)


def test_a_model_that_counted_the_parent_category_is_scored_with_it(tmp_path):
    write(tmp_path / "net.cfg", "[net]\nwidth=8\nheight=4\nchannels=3\n[conv]\nfilters=9\n[yolo]\nclasses=4")
    result = jdl.evaluate(jdl.darknet.load(tmp_path / "net.cfg"), FAULTS / "roboflow-parent-category/a")
    assert (result.names, result.objects) == (("shapes", *SHAPES), (0, 2, 1, 1))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0 .5 .5 .5 .5 37.5", "line 1: expected the five numbers"),  # a turned box
        ("a.xml", voc_text([(0, 1, 1, "1,200", 9)]), "needs a <name>, and a <bndbox> with numbers"),
        ("a.xml", voc_text([(0, 1, 1, 9, 9)], extra="<difficult>maybe</difficult>"), "must be 0 or 1, not 'maybe'"),
        ("a.xml", voc_text([(0, 1, 1, 9, 9)] * 2).replace("cat", "Cat", 1), "'Cat' and 'cat' differ only in case"),
        ("data.yaml", "train: .\nnames:\n  0: cat\n  1:", "line 2: .* none may be empty"),
    ],
)
def test_what_has_two_meanings_is_refused(name, text, message, tmp_path):
    image(tmp_path / "a.jpg")
    write(tmp_path / name, text)
    with pytest.raises(jdl.DataError, match=message):
        jdl.data.load(tmp_path)


@pytest.mark.parametrize(("mark", "crowds"), [(1, [True]), (True, [True]), ("true", [True]), (0, []), (None, [])])
def test_a_crowd_in_any_spelling(mark, crowds, tmp_path):
    image(tmp_path / "a.jpg")
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 20], "iscrowd": mark}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [box],
    }
    write(tmp_path / "coco.json", json.dumps(content))
    assert jdl.data.load(tmp_path).examples[0].is_crowd.tolist() == crowds
