"""What the accelerator benchmark compiles, checks and times for one layer or one network."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from accelerator_layers import families_for, operands_of, packed, reference, repeated, with_kernel, with_xla, work_of
from plans import plan_of

import jdl
from jdl._backend import pallas
from jdl._graph.tracing import AnyModel
from jdl_kernels import families
from jdl_kernels.families import Choice
from jdl_kernels.geometry import Shape
from jdl_kernels.layers import PallasLayer, Reorg

if TYPE_CHECKING:
    from with_torch import Torch

Key = TypeVar("Key")
Array = TypeVar("Array", jax.Array, np.ndarray)
Name = str | Choice  # of one of a trial's programs
# For each program, a function that returns it compiled, or raises what its compiler raised.
Compiled = dict[Name, Callable[[], jax.stages.Compiled]]
Row = dict[str, Any]
Run = Callable[[], Any]

# These options are for programs with nothing for XLA to tune, or that are not timed. Tuning takes seconds for each.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# A tolerance bounds the error of every element, relative to that element's size plus the typical size.
KERNEL_TOLERANCE = 2**-7  # one rounding to bfloat16, or the rounded operands of float32 products on a GPU
TPU_FLOAT32_TOLERANCE = 2**-5  # its matrix unit rounds the operands to bfloat16
EXACT_TOLERANCE = 2**-13
PEER_TOLERANCE = 2**-3  # XLA and PyTorch may round after every step
NETWORK_TOLERANCE = 2**-2  # between two results in bfloat16, each of which can be 2^-4 or more from float32's

_MAX_COPIES = 16
_COPIED_BYTES = 512 << 20


class Program(NamedTuple):
    lower: Callable[[], jax.stages.Lowered]
    tuned: bool = True


class WrongValues(Exception):
    pass


def is_rehearsal() -> bool:
    return pallas.default_target().interpreted


def median_times(runs: Mapping[Key, Run], wait: Callable[[Any], object], rounds: int, queued: int) -> dict[Key, float]:
    """Returns the microseconds for one call. The runs take turns, and `queued` calls share one wait for the device."""
    warm_up = 2
    if is_rehearsal():
        warm_up = 0
        rounds = queued = 1
    samples: dict[Key, list[float]] = {name: [] for name in runs}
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


def worst_error(got: Array, want: Array, numpy: ModuleType = np) -> Array:
    """Every element counts: one wrong edge would vanish in an average."""
    got = got.astype(np.float32)
    want = want.astype(np.float32)
    errors = abs(got - want) / (abs(want) + numpy.sqrt(numpy.mean(want**2)))
    return numpy.max(numpy.where(numpy.isnan(errors), np.inf, errors))


def checked(error: jax.Array | np.ndarray | float, tolerance: float) -> float:
    if not float(error) <= tolerance:
        raise WrongValues(f"off by {float(error):.1e}, where {tolerance:.1e} is allowed")
    return float(error)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


@dataclasses.dataclass
class LayerTrial:
    """One layer through XLA and each kernel at each tiling. If it is not `timed`, it checks one tiling of each."""

    layer: PallasLayer
    timed: bool = True
    # Whether to take the tilings with negative starts: as well as the others if it is timed, and else instead of them.
    negative_starts: bool = False
    error_of: Callable[..., jax.Array] = dataclasses.field(init=False)  # takes a result, and then the operands

    @property
    def name(self) -> str:
        return str(self.layer) + " with negative starts" * (self.negative_starts and not self.timed)

    @property
    def copies(self) -> int:
        if not self.timed:
            return 1
        return max(1, min(2 if is_rehearsal() else _MAX_COPIES, _COPIED_BYTES // work_of(self.layer)[1]))

    def choices(self) -> list[Choice]:
        """The kernels to try. Each family's default tiling comes before its others."""
        target = pallas.default_target()
        choices = []
        for family in families_for(self.layer, target):
            kernels = families.load(family)
            tilings = list(kernels.tilings(self.layer, target)) if self.timed or not self.negative_starts else []
            if self.negative_starts:
                tilings += kernels.unconfirmed_tilings(self.layer, target)
            choices += [Choice(family, tiles) for tiles in tilings[: None if self.timed else 1]]
        return choices

    def programs(self) -> dict[Name, Program]:
        layer = self.layer

        def program(function: Callable[..., object], shapes: Sequence[jax.ShapeDtypeStruct], tuned: bool) -> Program:
            return Program(lambda: jax.jit(function).lower(*shapes), tuned)

        def error_of(got: jax.Array, *operands: jax.Array) -> jax.Array:
            return worst_error(got, reference(layer, *operands), jnp)

        result = jax.ShapeDtypeStruct(layer.output, layer.dtype)
        programs: dict[Name, Program] = {"reference": program(error_of, [result, *operands_of(layer)], tuned=False)}
        for choice in self.choices():
            kernel = functools.partial(with_kernel, layer, pallas.default_target(), choice)
            programs[choice] = program(repeated(kernel, self.copies), operands_of(layer, choice.family), tuned=False)
        if self.timed:
            xla = functools.partial(with_xla, layer)
            programs["xla"] = program(repeated(xla, self.copies), operands_of(layer), tuned=True)
        return programs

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
        on_tpu = pallas.default_target().platform == "tpu" and self.layer.dtype == "float32"
        return TPU_FLOAT32_TOLERANCE if on_tpu else KERNEL_TOLERANCE

    def measure(self, compiled: Compiled) -> Row:
        self.error_of = compiled.pop("reference")()
        operands = jax.device_put(self.operands())
        choices = self.choices()
        defaults = {choice.family: choice for choice in reversed(choices)}
        arguments = {family: packed(self.layer, family, operands) for family in defaults}
        runs: dict[Name, Run] = {}
        errors = {}
        failures = []
        for name, program in compiled.items():
            try:
                run = functools.partial(program(), *(arguments[name.family] if isinstance(name, Choice) else operands))
                tolerance = PEER_TOLERANCE if name == "xla" else self.tolerance()
                errors[name] = checked(self.error_of(run()[0], *operands), tolerance)
                runs[name] = run
            except Exception as error:  # The compilers raise many kinds, and the other programs still matter.
                # A tiling other than the default may simply be too large for this device.
                if name in ("xla", *defaults.values()) or "RESOURCE_EXHAUSTED" not in str(error):
                    failures.append(f"{name}: {describe(error)}")
        row: Row = {"pallas_error": max((errors[choice] for choice in choices if choice in runs), default=None)}
        if self.timed:
            times = median_times(runs, jax.block_until_ready, 5, 6)
            row |= _timings(choices, {name: us / self.copies for name, us in times.items()})
        return row | {"failures": failures}

    def measure_torch(self, torch: "Torch") -> Row:
        operands = self.operands()
        run = torch.layer(self.layer, operands)
        checked(self.error_of(torch.to_numpy(run()[0]).astype(operands[0].dtype), *operands), PEER_TOLERANCE)
        return {"torch_us": median_times({"torch": run}, torch.wait, 5, 2 * self.copies)["torch"]}


def _timings(choices: Sequence[Choice], times: Mapping[Name, float]) -> Row:
    """The best time of each family, and the best of all under "pallas_us". "sweep" is that of the best family."""
    row: Row = {
        "xla_us": times.get("xla"),
        "pallas_us": None,
        "kernels": None,
        "tiles": None,
        "sweep": [],
        "sweeps": {},
    }
    for choice in choices:
        row["sweeps"].setdefault(choice.family, []).append([choice.tiles, times.get(choice)])
    for choice in sorted((each for each in choices if each in times), key=times.__getitem__, reverse=True):
        row |= {f"{choice.family}_us": times[choice], "pallas_us": times[choice]}
        row |= {"kernels": choice.family, "tiles": choice.tiles, "sweep": row["sweeps"][choice.family]}
    return row


@dataclasses.dataclass
class NetworkTrial:
    """The time from a call to its results, for a float32 batch that is on the device already."""

    name: str
    model: AnyModel
    shape: Shape
    dtype: str
    weights: dict[Name, Sequence[object]] = dataclasses.field(default_factory=dict)
    expected: Sequence[np.ndarray] = ()

    def programs(self) -> dict[Name, Program]:
        def lower(name: str, implementation: str | None) -> jax.stages.Lowered:
            # A call would disturb XLA while it tunes other programs on the device, so this compiles ahead of time.
            x = jax.ShapeDtypeStruct(self.shape, jnp.float32)
            predictor = jdl.for_inference(self.model, implementation=implementation, dtype=self.dtype)
            bound = predictor._for_input(x)
            self.weights[name] = bound.args
            return bound.func.lower(*bound.args, x)  # type: ignore[attr-defined]

        choices = {"xla": "xla", "pallas": "pallas", "default": None}
        return {name: Program(functools.partial(lower, name, choice)) for name, choice in choices.items()}

    def measure(self, compiled: Compiled) -> Row:
        x = jax.device_put(random_array(self.shape, "float32"))
        runs: dict[Name, Run] = {"xla": functools.partial(compiled.pop("xla")(), *self.weights.pop("xla"), x)}
        self.expected = jax.device_get(runs["xla"]())
        row = {}
        failures = []
        for name, program in compiled.items():
            try:
                run = functools.partial(program(), *self.weights.pop(name), x)
                row[f"{name}_error"] = self._checked(jax.device_get(run()))
                runs[name] = run
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        times = median_times(runs, jax.block_until_ready, self._rounds, 1)
        return row | {f"{name}_us": us for name, us in times.items()} | {"failures": failures}

    def measure_torch(self, torch: "Torch") -> Row:
        run = torch.network(plan_of(self.model, self.shape), random_array(self.shape, "float32"))
        self._checked(list(map(torch.to_numpy, run())))
        return {"torch_us": median_times({"torch": run}, torch.wait, self._rounds, 1)["torch"]}

    @property
    def _rounds(self) -> int:
        return max(15, 100 // self.shape[0])

    def _checked(self, heads: Sequence[np.ndarray]) -> float:
        errors = [float(worst_error(got, want)) for got, want in zip(heads, self.expected, strict=True)]
        return checked(max(errors), NETWORK_TOLERANCE)


Trial = LayerTrial | NetworkTrial
