"""A frozen, compiled copy of a model."""

import functools
import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import dispatch
from jdl._backend.forks import refuse_after_fork
from jdl._base import checks
from jdl._base.detector import DetectorSpec, ModelInfo, info_of
from jdl._base.errors import JdlError
from jdl._graph.fusion import fuse
from jdl._graph.plan import Plan
from jdl._graph.tracing import AnyModel, Snapshot, compact, trace
from jdl._graph.weights import WeightCache
from jdl.inference._explanation import explain
from jdl.inference._lowering import compute_in, for_cpu_kernels, lower
from jdl_kernels import cpu

_MAX_SHAPES = 16

Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def for_inference(
    model: AnyModel,
    *,
    implementation: str | None = None,
    dtype: jax.typing.DTypeLike | None = None,
    detector_spec: DetectorSpec | None = None,
    names: Sequence[str] | None = None,
) -> "Predictor":
    """Returns a fast, immutable copy of a model in eval mode. Later changes to the model do not reach it.

    Batch norm is folded, bias, activation, pooling and residuals are fused, and weights are packed. Layers
    that jdl does not know run as they are. Each new input shape is compiled on its first call, and the 16 that were
    used last are kept. Arrays that a plain function closes over are not part of the copy: they are read when a
    shape is compiled.

    Args:
        model: an NNX module, an Equinox module or a function, from one NHWC array to any tree of arrays.
        implementation: "native" for the CPU kernels, "pallas" for the GPU and TPU kernels, or "xla". None takes the
            fastest that can run.
        dtype: float32, bfloat16 or float16, for the layers that jdl knows; by default the model's own. Batch norm is
            folded before rounding. Other layers and the results keep their dtypes. On a CPU it is a permission: with
            bfloat16 each convolution multiplies in 16 bits where that is faster, and float16 runs as float32. A
            quantised model has that permission by default.
        detector_spec: how `jdl.detect` prepares images and decodes outputs; by default the model's `detector_spec`.
        names: the class names, for `jdl.detect` to pass on; by default the model's `class_names`.

    Example:
        >>> model = jdl.load("demo")
        >>> x = jnp.ones((1, 32, 48, 3))
        >>> bool(jnp.allclose(jdl.for_inference(model)(x)[0], model(x)[0], atol=1e-5))
        True
    """
    if not callable(model) or isinstance(model, Predictor):
        raise JdlError(f"for_inference: model must be a module or a function, not a {type(model).__name__}")
    return Predictor(model, implementation=implementation, dtype=dtype, detector_spec=detector_spec, names=names)


class Predictor:
    """The result of `for_inference`. `predictor(x)` equals `model(x)` to rounding, also under jit and vmap.

    It can be pickled if its model can. The unpickled copy compiles again.

    Args:
        model: an NNX module, an Equinox module or a function, from one NHWC array to any tree of arrays.
        implementation: "native", "pallas" or "xla". None takes the fastest that can run.
        dtype: float32, bfloat16 or float16, for the layers that jdl knows; by default the model's own.
        detector_spec: how `jdl.detect` prepares images and decodes outputs; by default the model's `detector_spec`.
        names: the class names; by default the model's `class_names`.

    Example:
        >>> predictor = jdl.for_inference(jdl.load("demo"), implementation="xla")
        >>> predictor.implementation, predictor.detector_spec.input_shape
        ('xla', (192, 256, 3))
    """

    def __init__(
        self,
        model: AnyModel,
        *,
        implementation: str | None = None,
        dtype: jax.typing.DTypeLike | None = None,
        detector_spec: DetectorSpec | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        refuse_after_fork("for_inference")
        self._dtype = None if dtype is None else _float_dtype(dtype)
        self._named = implementation
        info = info_of(model)
        names = info.names if names is None else names
        if isinstance(names, str | os.PathLike):
            raise JdlError("for_inference: names must be a list; read a file of them with jdl.darknet.read_names")
        names = None if names is None else checks.class_names("for_inference", names)
        self._info = info._replace(spec=detector_spec or info.spec, names=names)
        self._snapshot = Snapshot(compact(model))
        self._start()

    def _start(self) -> None:
        """Sets up the state that is not pickled."""
        self._implementation = dispatch.choose("for_inference", self._named, not_native=cpu.unavailable())
        self._weights = WeightCache()
        self._lock = threading.RLock()
        self._compiled: dict[Hashable, functools.partial] = {}  # the most recently used comes last

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_snapshot", "_named", "_dtype", "_info")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def implementation(self) -> str:
        """Names what runs its convolutions. By default, layers that benchmarked faster on Pallas use Pallas."""
        return self._implementation

    @property
    def detector_spec(self) -> DetectorSpec | None:
        return self._info.spec

    @property
    def names(self) -> Sequence[str] | None:
        return self._info.names

    def model_info(self) -> ModelInfo:
        """Returns what the rest of jdl asks of a model."""
        return self._info

    def __call__(self, x: jax.typing.ArrayLike) -> Any:
        """Runs the model, and returns the same tree of arrays.

        Args:
            x: the model's input, usually [N, H, W, C]. A new shape or dtype is compiled first.
        """
        refuse_after_fork("predictor")
        if type(x) is np.ndarray and x.dtype == np.float32:
            return self._for_input(x)(x)  # jit takes it as it is, which is quicker than device_put
        if isinstance(x, np.ndarray):
            x = jax.device_put(x)  # jnp.asarray would compile and keep a program for each shape
        x = x if isinstance(x, jax.Array) else checks.array("predictor", "x", x)
        return self._for_input(x)(x)

    def explain(self, x: jax.Array | np.ndarray | jax.ShapeDtypeStruct | Sequence[int] | None = None) -> str:
        """Lists the ops in the order they run: what was fused, and what was left to XLA and why. It runs nothing.

        Args:
            x: an input, or the whole shape of a float32 input. By default it is one image of the detector's size.

        Example:
            >>> print(jdl.for_inference(lambda x: jnp.sin(jax.nn.silu(x)), implementation="xla").explain((1, 4, 6, 3)))
            Native calls: 0. Ops left to XLA: 2.
            XLA:
              swish -> [1, 4, 6, 3]: the predictor's implementation is 'xla'
              sin -> [1, 4, 6, 3]: no fused op matches it
        """
        if x is None and self._info.spec is not None:
            x = (1, *self._info.spec.input_shape)
        if isinstance(x, tuple | list) and all(isinstance(size, int | np.integer) and size > 0 for size in x):
            x = jax.ShapeDtypeStruct(x, np.float32)
        if not isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            raise JdlError(f"explain: x must be an input or its shape, such as (1, 416, 416, 3), not {x!r}")
        with self._lock:
            plan = self._plan(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)))
            return explain(plan, self._implementation, self._named, self._weights)

    def __repr__(self) -> str:
        return f"<jdl.Predictor on {self._implementation}>"

    def _for_input(self, x: Shaped) -> functools.partial:
        key = x.shape, x.dtype, jax.default_matmul_precision.value
        with self._lock:
            compiled = self._compiled.pop(key, None) or self._compile(x)
            self._compiled[key] = compiled
            if len(self._compiled) > _MAX_SHAPES:
                del self._compiled[next(iter(self._compiled))]
        return compiled

    def _plan(self, x: Shaped) -> Plan:
        plan = fuse(trace(self._snapshot, x.shape, x.dtype))
        if self._dtype is not None:
            # XLA is slower in 16 bits on a CPU, and the CPU kernels narrow their operands themselves.
            is_widened = dispatch.default_platform() == "cpu" and self._named in (None, "native")
            plan = compute_in(plan, np.dtype(np.float32) if is_widened else self._dtype)
        return for_cpu_kernels(plan, self._dtype) if self._implementation == "native" else plan

    def _compile(self, x: Shaped) -> functools.partial:
        return compile_plan(lower(self._plan(x), self._implementation, self._named, self._weights), self._snapshot)


def _float_dtype(dtype: jax.typing.DTypeLike) -> np.dtype:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    checks.choice("for_inference", "dtype", name, ("float32", "bfloat16", "float16"))
    return jnp.dtype(name)


def compile_plan(plan: Plan, model: Snapshot) -> functools.partial:
    """Returns a jitted function with the weights bound as arguments: XLA is slow to compile large constants."""
    values = [value for value in plan.constants() if value.shape]
    with jax.core.eval_context():
        arrays = jax.device_put([value.constant for value in values])

    @jax.custom_jvp
    def forward(arrays: list[jax.Array], x: jax.Array) -> Any:
        return jax.tree.unflatten(plan.structure, plan.run(x, dict(zip(values, arrays, strict=True))))

    # The plan has lost the model's own derivative rules, so derivatives come from the model.
    forward.defjvp(lambda primals, tangents: jax.jvp(model, primals[1:], tangents[1:]))
    return functools.partial(jax.jit(forward), arrays)
