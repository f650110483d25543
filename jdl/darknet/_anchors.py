"""Corrects two mistakes that published cfgs have in their anchors. The head refuses any other."""

from collections.abc import Mapping, Sequence

from jdl.darknet._section import Section
from jdl.darknet._syntax import CfgBlock
from jdl.darknet.sections.heads import AnchorHead, MaskedHead


def mend_anchors(sections: Sequence[Section], blocks: Sequence[CfgBlock]) -> Mapping[int, Mapping[str, str]]:
    """Warns, and returns the keys to change, by layer."""
    heads = {index: head for index, head in enumerate(sections) if isinstance(head, AnchorHead)}
    anchors = {index: head.anchors for index, head in heads.items() if head.anchors}
    masks = {index: head.mask if isinstance(head, MaskedHead) else None for index, head in heads.items()}
    fully_used = {given for index, given in anchors.items() if 2 * max(masks[index] or [-1]) + 2 == len(given)}
    changes = {}
    for index, given in anchors.items():
        head = heads[index]
        entry = next(each for each in blocks[index].entries if each.key.lower() == "anchors" and each.value)
        missing = 2 * head.num - len(given)
        pairs = len(given) // 2
        if missing < 0 and masks[index] and given in fully_used:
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
