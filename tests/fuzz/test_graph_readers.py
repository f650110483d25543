"""Damaged ONNX and Caffe files give a model that traces, or a JdlError that names a file."""

import random
import re
import warnings

import jax
import numpy as np
import pytest

import jdl
from jdl._imported.operators import OPERATORS
from jdl.caffe._layers import LAYERS
from tests.formats import caffe_files, onnx_files

NUMBERS = [0, 1, 1, 2, 3, 4, -1, -2, 7, 1000, 65536, 2**31 - 1, -(2**31), 2**62]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 5))]


def loads(*paths, **options):
    with warnings.catch_warnings(action="ignore", category=jdl.JdlWarning):
        try:
            model = jdl.load(*paths, **options)
        except jdl.JdlError as error:
            assert str(error).startswith(tuple(map(str, paths)))
            return False
    jax.eval_shape(model.__call__, jax.ShapeDtypeStruct((2, *model.input_shape), np.float32))
    return True


def damaged(data, generator):
    at = generator.randrange(len(data))
    return data[:at] + generator.randbytes(1) + data[at + generator.choice([1, 1, 1, 0, 9, len(data)]) :]


def mutate(model, generator):
    graph = model.graph
    node = generator.choice(graph.node)
    tensor = generator.choice(graph.initializer)
    dice = generator.random()
    if dice < 0.15:
        node.op_type = generator.choice(sorted(OPERATORS))
    elif dice < 0.4:
        names = ["", tensor.name, *generator.choice(graph.node).output]
        node.input[generator.randrange(len(node.input))] = generator.choice(names)
    elif dice < 0.7:
        attribute = generator.choice([each for node in graph.node for each in node.attribute])
        attribute.i = generator.choice(NUMBERS)
        if attribute.ints:
            attribute.ints[generator.randrange(len(attribute.ints))] = attribute.i
    elif dice < 0.85:
        tensor = generator.choice([each for each in graph.initializer if each.data_type == each.INT64])
        tensor.raw_data = tensor.raw_data[:-8] + np.int64(generator.choice(NUMBERS)).tobytes()
    elif dice < 0.9:
        tensor.data_type = generator.randrange(27)
    elif dice < 0.95:
        tensor.dims.reverse()
    else:
        generator.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = generator.choice(NUMBERS)


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_onnx(tmp_path, seed):
    generator = random.Random(seed)
    count = 80 if seed else 20
    loaded = 0
    for _ in range(count):
        if generator.random() < 0.6:
            b = onnx_files.Builder((1, 3, 12, 20))
            model = b.model(*onnx_files.mixed(b))
        else:
            b = onnx_files.Builder()
            model = b.model(generator.choice([onnx_files.ultralytics, onnx_files.end_to_end])(b), **onnx_files.METADATA)
        if is_structural := generator.random() < 0.75:
            mutate(model, generator)
        data = model.SerializeToString()
        (tmp_path / "m.onnx").write_bytes(data if is_structural else damaged(data, generator))
        loaded += loads(tmp_path / "m.onnx")
    assert 0 < loaded < 0.8 * count


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_caffe(tmp_path, seed):
    generator = random.Random(seed)
    count = 80 if seed else 20
    loaded = 0
    for _ in range(count):
        text = caffe_files.PROTOTXT
        weights = caffe_files.caffemodel()
        pattern, choices = generator.choice(
            [
                (r"(?<=[ \[])-?\d[\d.]*", [*NUMBERS, "nan", "1e30", 0.5]),
                (r'(?<=type: ")\w+', sorted(LAYERS)),
                (r'(bottom|top): "\w+"', ["", *re.findall(r'(?:bottom|top): "\w+"', text)]),
                (r"\S+", ["", "{", "}", '"', "\\", "\u0663"]),
                (None, None),
            ]
        )
        if pattern is None:
            weights = damaged(weights, generator)
        else:
            start, end = generator.choice(list(re.finditer(pattern, text))).span()
            text = f"{text[:start]}{generator.choice(choices)}{text[end:]}"
        loaded += loads(*caffe_files.write(tmp_path, text, weights), bgr=True)
    assert 0 < loaded < 0.8 * count
