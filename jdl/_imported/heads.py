"""What the families share in giving a graph's head other classes and another input size."""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import Editor
from jdl._imported.evidence import Evidence
from jdl._imported.graph import Graph
from jdl._imported.resizing import resized
from jdl._imported.running import run_node
from jdl._imported.tails import HeadLevel, Tail, with_tail
from jdl._imported.values import Maps, joined
from jdl._modules.trainable import take_entries


def not_standard(graph: Graph) -> JdlError:
    return JdlError(
        f"{graph.path}: its head is not the usual one of {graph.convention.family!r}, so jdl cannot refit it"
    )


def proven_levels(evidence: Evidence, fits: Callable[[Sequence[int]], bool], tail: Tail) -> list[HeadLevel]:
    """Finds the order of each level's last convolutions in which the family's tail gives what the file's own does.

    `fits` says whether they could have these channels, in that order.
    """
    graph = evidence.graph
    heads = evidence.heads(0)
    sizes = evidence.maps(0)
    if any(node.op != "Conv" for node in heads) or len({tuple(each) for each in sizes.values()}) != 1:
        raise not_standard(graph)
    [channels, *_] = sizes.values()
    maps = [[node.outputs[0] for node in heads if evidence.values[node.outputs[0]].shape[2:] == size] for size in sizes]
    for order in itertools.permutations(range(len(channels))) if len(channels) <= 3 else ():
        widths = tuple(channels[at] for at in order)
        levels = [
            HeadLevel(evidence.stride_of(size), tuple(names[at] for at in order), widths)
            for size, names in zip(sizes, maps, strict=True)
        ]
        if fits(widths) and _has_tail(evidence, levels, tail):
            return levels
    raise not_standard(graph)


def _has_tail(evidence: Evidence, levels: Sequence[HeadLevel], tail: Tail) -> bool:
    """Compares the two tails on random logits."""
    old = evidence.graph
    new = with_tail(old.replace(outputs=(), logits=()), levels, tail, "jdl/trial")
    generator = np.random.default_rng(0)
    shapes = {name: evidence.values[name].shape for level in levels for name in level.maps}
    logits = {name: generator.normal(size=(n, h, w, c)).astype(np.float32) for name, (n, c, h, w) in shapes.items()}

    def output(graph: Graph, logits: dict[str, jax.Array]) -> jax.Array:
        known = evidence.values if graph is old else graph.constants
        values = {name: each for name, each in known.items() if not isinstance(each, jax.ShapeDtypeStruct)}
        values |= {name: Maps(x, len(x)) for name, x in logits.items()}
        needed = graph.behind(graph.outputs[:1], lambda node: node.outputs[0] in values)
        for node in graph.in_order(each for each in needed if each.outputs[0] not in values):
            values |= zip(node.outputs, run_node(graph, node, [values[name] for name in node.inputs], 1), strict=True)
        return joined(values[graph.outputs[0]], 1)

    want, got = jax.device_get(jax.jit(lambda logits: [output(graph, logits) for graph in (old, new)])(logits))
    if want.shape != got.shape:
        return False
    if tail.rows:  # Rows with nearly equal scores may change places.
        want, got = np.sort(want, 1), np.sort(got, 1)
    # A file in half precision, or with 8-bit weights, holds its tables only roughly.
    cells = int(np.argmax(want.shape[1:])) + 1
    return bool(np.quantile(np.abs(got - want) / (1 + np.abs(want).max(cells, keepdims=True)), 0.999) <= 0.02)


def resized_body(evidence: Evidence, levels: Sequence[HeadLevel], size: Sequence[int], *others: str) -> Editor[Graph]:
    """Returns an editor of the graph at that size, up to the levels' maps and these other values."""
    graph = evidence.graph
    if any(side % levels[-1].stride for side in (*size, *evidence.size)):
        raise JdlError(f"train: {graph.path} needs a width and a height that are multiples of {levels[-1].stride}")
    body = graph.replace(outputs=(*(name for level in levels for name in level.maps), *others), logits=()).pruned()
    return Editor(resized(body, evidence.values, tuple(size)), keep_nodes=True)


def take_filters(
    editor: Editor[Graph], output: str, before: int, entries: Sequence[int | None], blank: float | Sequence[float]
) -> None:
    """Keeps these of each anchor's `before` filters in the convolution that makes `output`.

    None stands for a blank filter, whose bias is `blank`.
    """
    conv = editor.graph.makers[output]
    if conv.attributes.get("group", 1) != 1:
        raise not_standard(editor.graph)
    kernel = editor.constants[conv.inputs[1]]
    bias = editor.constants[conv.inputs[2]] if any(conv.inputs[2:]) else np.zeros(len(kernel), np.float32)
    kernel = np.ascontiguousarray(take_entries(kernel.T, before, entries, 0).T)
    blanks = np.where([entry is None for entry in entries], blank, 0).astype(np.float32)
    bias = take_entries(bias, before, entries, 0) + np.resize(blanks, len(kernel))
    inputs = conv.inputs[0], editor.constant(f"{conv.name}.kernel", kernel), editor.constant(f"{conv.name}.bias", bias)
    editor.nodes = [node._replace(inputs=inputs) if node.name == conv.name else node for node in editor.nodes]


def with_filters(
    editor: Editor[Graph], levels: Sequence[HeadLevel], part: int, entries: Sequence[int | None], blank: float
) -> list[HeadLevel]:
    """Applies `take_filters` to one convolution of each level."""
    channels = [*levels[0].channels]
    if list(entries) != list(range(channels[part])):
        for level in levels:
            take_filters(editor, level.maps[part], channels[part], entries, blank)
    channels[part] = len(entries)
    return [level._replace(channels=tuple(channels)) for level in levels]
