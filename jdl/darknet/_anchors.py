"""Two slips in lists of anchors that published cfgs have. Any other misfit is an error of the head."""

from collections.abc import Mapping, Sequence
from typing import Any

from jdl.darknet._section import Section
from jdl.darknet._syntax import Block
from jdl.darknet.sections.heads import Head


def mend_anchors(sections: Sequence[Section], blocks: Sequence[Block]) -> Mapping[int, Mapping[str, str]]:
    """Warns, and returns the keys to change, by layer."""
    heads: dict[int, Any] = {
        index: head for index, head in enumerate(sections) if isinstance(head, Head) and getattr(head, "anchors", None)
    }
    masks = {index: getattr(head, "mask", None) for index, head in heads.items()}
    fully_used = {head.anchors for i, head in heads.items() if 2 * max(masks[i] or [-1]) + 2 == len(head.anchors)}
    changes = {}
    for index, head in heads.items():
        entry = next(each for each in blocks[index].entries if each.key.lower() == "anchors" and each.value)
        missing = 2 * head.num - len(head.anchors)
        pairs = len(head.anchors) // 2
        if missing < 0 and masks[index] and head.anchors in fully_used:
            entry.line.warn(
                f"num={head.num}, but there are {pairs} anchors and a mask names the last. "
                f"Darknet would read beyond its list; jdl takes num={pairs}"
            )
            changes[index] = {"num": str(pairs)}
        elif 0 < missing <= entry.gaps:
            # Weights trained with this cfg learned Darknet's reading, so that is the one to follow.
            entry.line.warn(f"anchors is {missing} short for want of a comma; as in Darknet, 0.5 fills its end")
            changes[index] = {"anchors": entry.value.removesuffix(",") + ",0.5" * missing}
    return changes
