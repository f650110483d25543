"""Matches two lists of class names."""

from collections.abc import Sequence

from jdl.data._records import plain_name

# Darknet's coco.names keeps Pascal VOC's words for six of COCO's classes.
_COCO_SPELLING = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """For each of `names`, the index of the same class in `known`, or None.

    Darknet's spelling of a COCO class matches COCO's, and an underscore matches a space, unless either list has both.
    """
    exact = {name: index for index, name in reversed(list(enumerate(known)))}
    ours, theirs = _by_spelling(names), _by_spelling(known)
    respelled = {
        group.pop(): exact[theirs[key].pop()]
        for key, group in ours.items()
        if len(group) == 1 == len(theirs.get(key, ()))
    }
    return [exact.get(name, respelled.get(name)) for name in names]


def _by_spelling(names: Sequence[str]) -> dict[str, set[str]]:
    groups: dict[str, set[str]] = {}
    for name in names:
        groups.setdefault(plain_name(_COCO_SPELLING.get(name, name).replace("_", " ")), set()).add(name)
    return groups
