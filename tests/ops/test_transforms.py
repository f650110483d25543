"""Every op, in every implementation, under every JAX transform, against a NumPy oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jdl import ops
from tests.ops import cases
from tests.pallas_support import FAMILIES, interpreting
from tests.support import assert_close, needs_kernels, normal

PALLAS = {f"pallas-{family}": family for family in FAMILIES}  # whose kernels the CPU interprets
IMPLEMENTED = {"conv2d": ["xla", "native", None, *PALLAS], "conv3d": ["xla"], "reorg": ["xla", *PALLAS]}
# These have one example each. `make test` checks the values of the first set, and other files those of the second.
VALUE_OPS = {"corners_to_rotated", "rotated_bounds", "decode_angles", "decode_rotated", "assemble_masks", "mask_iou"}
VALUE_OPS |= {"decode_keypoints", "keypoint_similarity", "select_queries", "varifocal_loss"}
RECORDED_OPS = {"rotated_box_iou", "probabilistic_iou", "rotated_nms", "rotated_to_corners", "grid_sample"}
RECORDED_OPS |= {"mask_loss", "keypoint_loss", "deformable_attention", "set_loss"}
# `make test` runs these for the core ops, and CI for all.
SLOW_CHECKS = ("test_batch_sharding", "test_grad_of_grad", "test_vmap_over_each_argument_and_over_all")
SLOW_OPS = ("deform_conv2d", "roi_align", *VALUE_OPS)  # `make test` checks only their values
# Their gradients are Darknet's and not those of their values, so tests/training/test_losses.py has them.
LOSSES = {"yolo_loss", "region_loss", "YoloOptions", "RegionOptions"}
# These hold parts constant to the gradient, or take no array. test_aligned_loss.py has them.
LOSSES |= {"task_aligned_loss", "task_aligned_assignment", "grid_points"}
LOSSES |= {"rotated_aligned_loss"}  # It holds its assignment constant too; see test_task_losses.py.
LOSSES |= {"hungarian_match", "sine_position_embedding"}  # They have no gradient; see test_detr.py.
LOSSES |= {"fake_quantize"}  # Its gradient passes straight through the rounding; see test_fake_quantize.py.


def variants():
    for name in ops.__all__:  # an op with no case fails here
        if name in LOSSES:
            continue
        case = getattr(cases, name)
        if name not in IMPLEMENTED:
            yield pytest.param(st.composite(case)(), 1 if name in VALUE_OPS | RECORDED_OPS else 2, None, id=name)
        for implementation in IMPLEMENTED.get(name, []):
            marks = [needs_kernels] if implementation in ("native", None) else []
            kernels = PALLAS.get(implementation)
            strategy = st.composite(case)("pallas" if kernels else implementation)
            examples = 6 if name == "conv2d" and not kernels else 3
            yield pytest.param(strategy, examples, kernels, id=f"{name}-{implementation}", marks=marks)


def for_every_op(check):
    def with_marks(variant):
        slow = check.__name__ in SLOW_CHECKS and variant.id not in ("conv2d-None", "reorg-xla", "merge_sum")
        slow |= variant.id in SLOW_OPS and check.__name__ != "test_value_eagerly_and_under_jit"
        slow |= variant.id in RECORDED_OPS
        slow |= variant.id.endswith("mosaic") and check.__name__ != "test_value_eagerly_and_under_jit"
        return pytest.param(*variant.values, id=variant.id, marks=[*variant.marks, *[pytest.mark.exhaustive] * slow])

    @pytest.mark.parametrize(("strategy", "examples", "kernels"), list(map(with_marks, variants())))
    def test(strategy, examples, kernels):
        # Hypothesis starts with the smallest case of all, which is not worth compiling.
        skipped = []

        @settings(max_examples=examples + 1, phases=[Phase.generate])
        @given(strategy)
        def run(case):
            if not skipped:
                return skipped.append(case)
            with jax.numpy_dtype_promotion("strict"), interpreting(kernels):
                return check(case)

        run()

    return test


def like(arrays, seed):
    return tuple(normal(seed + index, *array.shape) for index, array in enumerate(arrays))


def moved(arguments, *steps):
    """The arguments in float64, after steps of (length, direction)."""
    return [a.astype(float) + sum(h * v[i].astype(float) for h, v in steps) for i, a in enumerate(arguments)]


def slope(function, arguments, direction, h=1e-7):
    return (function(*moved(arguments, (h, direction))) - function(*moved(arguments, (-h, direction)))) / (2 * h)


def losses(case):
    """One scalar function, twice. It is not linear, so that linear ops have a second derivative too."""
    [weights] = like([case.oracle(*case.arguments)], 100)
    return (
        lambda *args: jnp.sum(jnp.sin(case.function(*args)) * weights),
        lambda *args: np.sum(np.sin((case.held or case.oracle)(*args)) * weights),
    )


def gradient(loss, case):
    return jax.grad(loss, range(len(case.arguments)))


def assert_gradients(gradients, oracle, arguments):
    for index, each in enumerate(gradients):
        direction = [v * (i == index) for i, v in enumerate(like(arguments, 200))]
        terms = np.asarray(each, float) * direction[index]
        assert abs(terms.sum() - slope(oracle, arguments, direction)) < 1e-4 * (1 + np.linalg.norm(terms))


@for_every_op
def test_value_eagerly_and_under_jit(case):
    want = case.oracle(*case.arguments)
    assert_close(case.function(*case.arguments), want)
    assert_close(jax.jit(case.function)(*case.arguments), want)


@for_every_op
def test_vmap_over_each_argument_and_over_all(case):
    count = len(case.arguments)
    other = tuple(np.flip(a, 0) * np.float32(1.25) for a in case.arguments)
    for mapped in {*((i,) for i in range(count)), tuple(range(count))}:
        second = [other[i] if i in mapped else a for i, a in enumerate(case.arguments)]
        stacked = [np.stack([a, second[i]], 1) if i in mapped else a for i, a in enumerate(case.arguments)]
        got = jax.jit(jax.vmap(case.function, [1 if i in mapped else None for i in range(count)]))(*stacked)
        assert_close(got, [case.oracle(*case.arguments), case.oracle(*second)])


@for_every_op
def test_grad_and_jvp(case):
    (loss, oracle), direction = losses(case), like(case.arguments, 300)
    assert_gradients(jax.jit(gradient(loss, case))(*case.arguments), oracle, case.arguments)
    tangent = jax.jit(lambda args: jax.jvp(case.function, args, direction)[1])(case.arguments)
    assert_close(tangent, slope(case.held or case.oracle, case.arguments, direction), 1e-4)


@for_every_op
def test_grad_of_grad(case):
    (loss, oracle), u, v = losses(case), like(case.arguments, 300), like(case.arguments, 400)

    def along_u(*args):
        return sum(jnp.sum(g * d) for g, d in zip(gradient(loss, case)(*args), u, strict=True))

    def mixed_difference(h):
        signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
        return sum(a * b * oracle(*moved(case.arguments, (a * h, u), (b * h, v))) for a, b in signs) / (4 * h * h)

    second = jax.jit(gradient(along_u, case))(*case.arguments)
    terms = np.concatenate([np.ravel(g * d) for g, d in zip(second, v, strict=True)]).astype(float)
    want, allowed = mixed_difference(1e-5), 1e-3 * (1 + np.linalg.norm(terms))
    assume(abs(want - mixed_difference(2e-5)) < allowed)  # else a step crossed a kink
    assert abs(terms.sum() - want) < allowed


@for_every_op
def test_batch_sharding(case):
    (loss, oracle), want = losses(case), case.oracle(*case.arguments)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((cases.BATCH,), ("batch",), (kind,), devices=jax.devices("cpu"))
        specs = [PartitionSpec("batch" if i < case.batched else None) for i in range(len(case.arguments))]
        arguments = jax.device_put(list(case.arguments), [NamedSharding(mesh, spec) for spec in specs])
        with jax.set_mesh(mesh):
            compiled = jax.jit(case.function).lower(*arguments).compile()
            got, gradients = compiled(*arguments), jax.jit(gradient(loss, case))(*arguments)
        assert "all-gather" not in compiled.as_text()
        assert got.ndim == 0 or len(got.addressable_shards[0].data) == 1
        assert_close(got, want)
        assert_gradients(gradients, oracle, case.arguments)
