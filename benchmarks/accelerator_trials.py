"""What the accelerator benchmark compiles, checks and times for one layer or one network."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from plans import plan_of

import jdl
from jdl._backend import conv_xla, pallas
from jdl._backend.activations import FUNCTIONS
from jdl_kernels import arithmetic
from jdl_kernels.geometry import Geometry, Shape
from jdl_kernels.layers import Convolution, Layer, Reorg

Row = dict[str, Any]
Run = Callable[[], Any]

# For programs that are not timed: a GPU would spend seconds on tuning each.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# Of the worst element, relative to its own size plus the typical one.
KERNEL_TOLERANCE = 2**-7  # one rounding to bfloat16, or the rounded operands of float32 products on a GPU
TPU_FLOAT32_TOLERANCE = 2**-5  # its matrix unit rounds the operands to bfloat16
EXACT_TOLERANCE = 2**-13
PEER_TOLERANCE = 2**-3  # XLA and PyTorch may round after every step
NETWORK_TOLERANCE = 2**-2  # between two results in bfloat16, each of which can be 2^-4 or more from float32's

_MOST_COPIES = 16
_COPIED_BYTES = 512 << 20


class Program(NamedTuple):
    lower: Callable[[], jax.stages.Lowered]
    tuned: bool = True


class WrongValues(Exception):
    pass


def is_rehearsal() -> bool:
    return jax.default_backend() == "cpu"


def median_times(runs: dict[Any, Run], wait: Callable[[Any], Any], rounds: int, queued: int) -> dict[Any, float]:
    """Microseconds for a call. The runs take turns, and `queued` calls share one wait for the device."""
    warm_up, rounds, queued = (0, 1, 1) if is_rehearsal() else (2, rounds, queued)
    samples: dict[Any, list[float]] = {name: [] for name in runs}
    for _ in range(warm_up + rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(queued):
                results = run()
            wait(results)
            samples[name].append((time.perf_counter() - start) / queued * 1e6)
    return {name: statistics.median(each[warm_up:]) for name, each in samples.items()}


@functools.cache
def _noise() -> np.ndarray:
    """Its length is prime, so that no two rows or images line up when it is repeated."""
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def random_array(shape: Shape, dtype: str, seed: int = 0, scale: float = 1) -> np.ndarray:
    values = np.roll(_noise(), 100_003 * seed)[: math.prod(shape)] * np.float32(scale)
    if not jnp.issubdtype(dtype, jnp.floating):
        values = abs(values) * 20
    return np.resize(values.astype(jnp.dtype(dtype)), shape)


def worst_error(got: Any, want: Any, numpy: Any = np) -> Any:
    """Every element counts: one wrong edge would vanish in an average."""
    got, want = got.astype(np.float32), want.astype(np.float32)
    errors = abs(got - want) / (abs(want) + numpy.sqrt(numpy.mean(want**2)))
    return numpy.max(numpy.where(numpy.isnan(errors), np.inf, errors))


def checked(error: Any, tolerance: float) -> float:
    if not float(error) <= tolerance:
        raise WrongValues(f"off by {float(error):.1e}, where {tolerance:.1e} is allowed")
    return float(error)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


def work_of(layer: Layer) -> tuple[int, int]:
    """Its floating-point operations, and the bytes that it cannot avoid moving."""
    flops = 2 * math.prod(layer.output[:3]) * math.prod(layer.kernel) if isinstance(layer, Convolution) else 0
    return flops, sum(map(math.prod, [*layer.operands, layer.output])) * jnp.dtype(layer.dtype).itemsize


def reference(layer: Layer, x: jax.Array, *others: jax.Array) -> jax.Array:
    """The layer in full float32, as a product for each tap, so that it owes nothing to cuDNN or to the kernels."""
    if isinstance(layer, Reorg):
        return pallas.with_xla(pallas.Call(layer, False), x)
    x, kernel, bias, *residual = (array.astype(jnp.float32) for array in (x, *others))
    geometry = layer.geometry

    def product(pixels: jax.Array, tap: jax.Array) -> jax.Array:
        groups = zip(jnp.split(pixels, geometry.groups, 3), jnp.split(tap, geometry.groups, 1), strict=True)
        return jnp.concatenate([jnp.tensordot(*pair, 1, precision="highest") for pair in groups], 3)

    if layer.depthwise:
        z = conv_xla.convolve_on_cpu(x, kernel, geometry, "highest")
    else:
        shifts = conv_xla.shifted_pixels(x, layer.kernel[:2], geometry)
        z = functools.reduce(jnp.add, map(product, shifts, kernel.reshape(-1, *layer.kernel[2:])))
    return sum(residual, FUNCTIONS[layer.activation](z + bias[None, None, None]))


def repeated(function: Callable[..., jax.Array], copies: int) -> Callable[..., Any]:
    """A small layer takes less time than a call from Python, so one program runs it several times over."""
    once = jax.jit(function)

    def program(*operands: jax.Array) -> tuple[jax.Array, jax.Array]:
        corners = []
        for _ in range(copies):
            # Without the barrier XLA would merge the copies, and without the corners drop them.
            operands, y = lax.optimization_barrier((operands, once(*operands)))
            corners.append(y[0, 0, 0, 0])
        return y, jnp.stack(corners)

    return program


def unusual_layers() -> Iterator[Layer]:
    """What the kernels offer and the detectors do not use."""
    same = Geometry((1, 1), ((1, 1), (1, 1)), (1, 1))
    skewed = Geometry((2, 3), ((0, 1), (2, 0)), (2, 1))
    for dtype in ("bfloat16", "float32"):
        dense = Convolution((2, 27, 45, 64), (3, 3, 64, 96), dtype, same, residual=True)
        yield from (dense._replace(activation=name) for name in arithmetic.ACTIVATIONS)
        yield dense._replace(kernel=(3, 3, 16, 96), geometry=same._replace(groups=4))
        yield dense._replace(kernel=(3, 3, 1, 128), geometry=same._replace(groups=64))
        yield dense._replace(x=(2, 27, 45, 255), kernel=(2, 3, 255, 3), geometry=skewed)
        for layout in ("reorg", "reorg3d"):
            forward = Reorg((2, 26, 38, 64), dtype, 2, layout)
            yield from (forward, forward._replace(x=forward.output, inverse=True))
    yield from (dense._replace(x=(batch, *dense.x[1:]), exact=True) for batch in (2, 32))
    yield dense._replace(dtype="float16")
    yield from (forward._replace(dtype=integers) for integers in ("int32", "int8", "uint8"))


@dataclasses.dataclass
class LayerTrial:
    """One layer through XLA and at each tiling or, if it is not `timed`, only the values at the default tiling."""

    layer: Layer
    timed: bool = True
    error_of: Any = None  # compiled: (a result, *operands) to its worst error

    @property
    def name(self) -> str:
        return str(self.layer)

    @property
    def copies(self) -> int:
        most = 1 if not self.timed else 2 if is_rehearsal() else _MOST_COPIES
        return max(1, min(most, _COPIED_BYTES // work_of(self.layer)[1]))

    def tilings(self) -> list[Any]:
        kernels = pallas.kernels(jax.default_backend())
        return [] if kernels.supports(self.layer) else kernels.tilings(self.layer)[: None if self.timed else 1]

    def programs(self) -> dict[Any, Program]:
        layer, kernels = self.layer, pallas.kernels(jax.default_backend())
        functions: dict[Any, Callable[..., jax.Array]] = {
            tiles: functools.partial(kernels.run, layer, tiles=tiles, interpret=is_rehearsal())
            for tiles in self.tilings()
        }
        if self.timed:
            functions["xla"] = functools.partial(pallas.with_xla, pallas.Call(layer, False))

        def lower(function: Callable[..., Any], *shapes: Shape) -> Callable[[], jax.stages.Lowered]:
            return lambda: jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, layer.dtype) for shape in shapes))

        def error_of(got: jax.Array, *operands: jax.Array) -> jax.Array:
            return worst_error(got, reference(layer, *operands), jnp)

        return {"reference": Program(lower(error_of, layer.output, *layer.operands), tuned=False)} | {
            name: Program(lower(repeated(function, self.copies), *layer.operands), tuned=name == "xla")
            for name, function in functions.items()
        }

    def operands(self) -> list[np.ndarray]:
        return [
            random_array(shape, self.layer.dtype, index, math.prod(shape[:3]) ** -0.5 if index == 1 else 1)
            for index, shape in enumerate(self.layer.operands)
        ]

    def tolerance(self) -> float:
        if isinstance(self.layer, Reorg):
            return 0
        if self.layer.exact:
            return EXACT_TOLERANCE
        on_tpu = jax.default_backend() == "tpu" and self.layer.dtype == "float32"
        return TPU_FLOAT32_TOLERANCE if on_tpu else KERNEL_TOLERANCE

    def measure(self, compiled: dict[Any, Callable[[], Any]]) -> Row:
        """`compiled` has a function for each program, which returns it or raises what its compiler raised."""
        self.error_of, operands, tilings = compiled.pop("reference")(), jax.device_put(self.operands()), self.tilings()
        runs: dict[Any, Run] = {}
        errors, failures = {}, []
        for name, program in compiled.items():
            try:
                run = functools.partial(program(), *operands)
                tolerance = PEER_TOLERANCE if name == "xla" else self.tolerance()
                errors[name], runs[name] = checked(self.error_of(run()[0], *operands), tolerance), run
            except Exception as error:  # the compilers raise many kinds, and the other programs still matter
                if name not in tilings[1:] or "RESOURCE_EXHAUSTED" not in str(error):  # else too large for this device
                    failures.append(f"{name}: {describe(error)}")
        row: Row = {"pallas_error": max((errors[tiles] for tiles in tilings if tiles in runs), default=None)}
        if self.timed:
            times = {name: us / self.copies for name, us in median_times(runs, jax.block_until_ready, 5, 6).items()}
            best = min((tiles for tiles in tilings if tiles in times), key=times.__getitem__, default=None)
            row |= {"xla_us": times.get("xla"), "pallas_us": times.get(best), "tiles": best}
            row |= {"sweep": [[tiles, times.get(tiles)] for tiles in tilings]}
        return row | {"failures": failures}

    def measure_torch(self, torch: Any) -> Row:
        operands = self.operands()
        run = torch.layer(self.layer, operands)
        checked(self.error_of(torch.to_numpy(run()[0]).astype(operands[0].dtype), *operands), PEER_TOLERANCE)
        return {"torch_us": median_times({"torch": run}, torch.wait, 5, 2 * self.copies)["torch"]}


@dataclasses.dataclass
class NetworkTrial:
    """The time from a call to its results, for a float32 batch that is on the device already."""

    name: str
    model: Any
    shape: Shape
    dtype: str
    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    expected: Sequence[np.ndarray] = ()

    def programs(self) -> dict[Any, Program]:
        def lower(name: str, implementation: str | None) -> jax.stages.Lowered:
            # Ahead of time, since a call would disturb XLA while it tunes the other programs on the device.
            x = jax.ShapeDtypeStruct(self.shape, jnp.float32)
            predictor = jdl.for_inference(self.model, implementation=implementation, dtype=self.dtype)
            bound = predictor._for_input(x)  # type: ignore[arg-type]
            self.weights[name] = bound.args
            return bound.func.lower(*bound.args, x)  # type: ignore[attr-defined]

        choices = {"xla": "xla", "pallas": "pallas", "default": None}
        return {name: Program(functools.partial(lower, name, choice)) for name, choice in choices.items()}

    def measure(self, compiled: dict[Any, Callable[[], Any]]) -> Row:
        x = jax.device_put(random_array(self.shape, "float32"))
        runs: dict[Any, Run] = {"xla": functools.partial(compiled.pop("xla")(), *self.weights.pop("xla"), x)}
        self.expected, row, failures = jax.device_get(runs["xla"]()), {}, []
        for name, program in compiled.items():
            try:
                run = functools.partial(program(), *self.weights.pop(name), x)
                row[f"{name}_error"], runs[name] = self._checked(jax.device_get(run())), run
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        times = median_times(runs, jax.block_until_ready, self._rounds, 1)
        return row | {f"{name}_us": us for name, us in times.items()} | {"failures": failures}

    def measure_torch(self, torch: Any) -> Row:
        run = torch.network(plan_of(self.model, self.shape), random_array(self.shape, "float32"))
        self._checked(list(map(torch.to_numpy, run())))
        return {"torch_us": median_times({"torch": run}, torch.wait, self._rounds, 1)["torch"]}

    @property
    def _rounds(self) -> int:
        return max(15, 100 // self.shape[0])

    def _checked(self, heads: Sequence[np.ndarray]) -> float:
        errors = [worst_error(got, want) for got, want in zip(heads, self.expected, strict=True)]
        return checked(max(errors), NETWORK_TOLERANCE)


Trial = LayerTrial | NetworkTrial
