"""A convolution with fixed weights, and all that fusion.py merges into it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._backend import conv_pallas, conv_primitive
from jdl._backend.convolution import convolve
from jdl._backend.dtypes import is_above_default, precision_in_force
from jdl._backend.rounding import WIDENING_MARK
from jdl._graph.nodes.activate import Activate
from jdl._graph.nodes.max_pool import MaxPool
from jdl._graph.nodes.quantize import Quantize
from jdl._graph.onnx_graph import window_attributes
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Translation, Value, WeightCache
from jdl._graph.plan import NCHW, NHWC, Order, permuted
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry

_HALVE = MaxPool((2, 2), Geometry((2, 2), ((0, 0), (0, 0)), (1, 1)))


@dataclasses.dataclass(frozen=True, eq=False)
class Conv(Op):
    """Computes activation(pool(conv(round(x), kernel * scale)) + bias) + residual. The pool is 2x2 at stride 2."""

    kernel: np.ndarray  # HWIO; floats or int8
    scale: np.ndarray  # kept apart until the end, so that each rewrite does not copy the kernel
    bias: np.ndarray
    geometry: Geometry
    precision: jax.lax.PrecisionLike = None
    activation: str = "linear"
    pooled: bool = False
    # Only the convolutions of a native call have these two.
    rounding: Quantize | None = None
    sixteen_bits: bool = False

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name == "conv_general_dilated":
            return _lax_convolution(site)
        call = site.params.get("call")
        if not isinstance(call, conv_primitive.Call) or call.role != conv_primitive.OUTPUT:
            return None
        if call.packing or len(site.inputs) > 3:
            return "it has been lowered for Pallas already"
        return _convolution(site, call.geometry, call.precision, call.activation)

    def __call__(self, x: jax.Array, *residual: jax.Array) -> jax.Array:
        x = self.rounding(x) if self.rounding else x
        return self._apply("xla", jnp.asarray(self.folded_kernel()), jnp.asarray(self.bias, x.dtype), x, *residual)

    def _apply(
        self, implementation: str | None, kernel: jax.Array, bias: jax.Array, x: jax.Array, *residual: jax.Array
    ) -> jax.Array:
        options = (*self.geometry, self.activation, self.precision, implementation)

        def convolution(kernel: jax.Array, bias: jax.Array, x: jax.Array, *residual: jax.Array) -> jax.Array:
            return convolve("conv2d", "HW", x, kernel, bias, *options, *residual)

        return self._with_pool(convolution, kernel, bias, x, *residual)

    def _with_pool(
        self,
        convolution: Callable[..., jax.Array],
        kernel: jax.Array,
        bias: jax.Array,
        x: jax.Array,
        *residual: jax.Array,
    ) -> jax.Array:
        if self.pooled:
            return ops.merge_sum(_HALVE(convolution(kernel, bias, x)), *residual)
        return convolution(kernel, bias, x, *residual)

    @property
    def has_integers(self) -> bool:
        """Whether both its input and its kernel fit in 8 bits."""
        return self.kernel.dtype == np.int8 and self.rounding is not None and self.rounding.fits_a_byte

    def folded_kernel(self) -> np.ndarray:
        dtype = np.promote_types(self.kernel.dtype, np.float32)
        folded = self.kernel * self.scale.astype(dtype)
        return folded if self.kernel.dtype == np.int8 else folded.astype(self.kernel.dtype, copy=False)

    def folded(self, weights: WeightCache, dtype: np.dtype) -> list[Value]:
        """Returns the kernel and the bias for XLA, rounded to `dtype` after folding."""
        return [
            self._cached(weights, ("kernel", dtype), lambda: self.folded_kernel().astype(dtype, copy=False)),
            self._cached(weights, ("bias", dtype), lambda: self.bias.astype(dtype)),
        ]

    def _cached(self, weights: WeightCache, form: Hashable, make: Callable[[], np.ndarray | jax.Array]) -> Value:
        return weights.get(self.kernel, (self.scale.tobytes(), self.bias.tobytes(), form), make)

    def why_not_native(self, x: Value) -> str | None:
        return super().why_not_native(x) or cpu.why_unsupported(x.shape, self.kernel.shape, x.dtype, self.geometry)

    def is_worth_a_call(self, node: Node) -> bool:
        return True

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor | cpu.Array:
        x, *residual = node.inputs
        shifts = [call.table(each.constant[0, 0, 0]) for each in residual if each.constant is not None]
        return self.append_to(call, call.read(x), *(shifts or map(call.read, residual)))

    def append_to(self, call: NativeCall, x: cpu.Tensor, residual: cpu.Tensor | cpu.Place | None = None) -> cpu.Tensor:
        allowed = cpu.Allowed(not is_above_default(self.precision), self.sixteen_bits, self.has_integers)
        layer = cpu.convolution_layer(
            x.shape,
            self.kernel.shape,
            self.geometry,
            self.activation,
            pooled=self.pooled,
            rounding=self.rounding.levels if self.rounding else None,
            allowed=allowed,
            packed=True,
            memory_price=call.memory_price,
        )
        form = layer.packing, self.geometry.groups
        pack = functools.cache(lambda: cpu.pack(layer, self.kernel, self.bias, self.scale))
        kernel = self._cached(call.weights, ("kernel", form), lambda: pack().kernel)
        floats = self._cached(call.weights, ("floats", form), lambda: pack().floats)
        return call.conv(layer, x, call.place(kernel), call.place(floats), residual)

    def lower_alone(self, node: Node, implementation: str | None, weights: WeightCache) -> Node:
        [x, *residual] = node.inputs
        call = conv_primitive.Call(self.geometry, "linear", precision_in_force(self.precision), bool(implementation))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        merged = bool(residual) and not self.pooled
        chosen = conv_pallas.choose(
            "conv2d", implementation, call, self.activation, like, self.kernel.shape, residual=merged
        )
        if chosen is None:
            inputs = (*self.folded(weights, x.dtype), *node.inputs)
            return Node(functools.partial(self._apply, implementation), inputs, node.outputs)
        pack = functools.cache(lambda: chosen.pack(self.folded_kernel().astype(x.dtype), self.bias.astype(x.dtype)))
        kernel = self._cached(weights, ("kernel", chosen.packing), lambda: pack()[0])
        bias = self._cached(weights, ("bias", chosen.packing), lambda: pack()[1])
        function = functools.partial(self._with_pool, chosen.with_packed_weights())
        return Node(function, (kernel, bias, *node.inputs), node.outputs)

    def to_onnx(self, graph: Translation, node: Node, weights: Sequence[str | np.ndarray] = ()) -> None:
        """`weights` stand in for the kernel and the bias."""
        [x] = node.inputs  # an exported plan has no pool or residual fused
        [y] = node.outputs
        options = window_attributes(self.kernel.shape[:2], self.geometry)
        options |= {"dilations": self.geometry.dilation, "group": self.geometry.groups}
        weights = weights or (self.folded_kernel().transpose(3, 2, 0, 1), self.bias.astype(y.dtype))
        linear = Value(y.shape, y.dtype)
        graph.set(linear, graph.add("Conv", graph.get(x, NCHW), *weights, **options), NCHW)
        activate = Activate(self.activation)
        activate.to_onnx(graph, Node(activate, (linear,), (y,)))

    def __str__(self) -> str:
        parts = {
            str(self.rounding): self.rounding is not None,
            "{}conv {}x{}".format("int8 " * self.has_integers, *self.kernel.shape): True,
            "scale": (self.scale != 1).any(),
            "bias": self.bias.any(),
            self.activation: self.activation != "linear",
            str(_HALVE): self.pooled,
        }
        return " + ".join(part for part, present in parts.items() if present)


def _kernel_of(site: MatchSite) -> Value:
    maker = site.maker(site.inputs[1])
    return maker.inputs[0] if maker and maker.mark == WIDENING_MARK else site.inputs[1]


def _convolution(site: MatchSite, geometry: Geometry, precision: jax.lax.PrecisionLike, activation: str) -> Answer:
    kernel, bias = _kernel_of(site), site.inputs[2:]
    if any(value.constant is None for value in (kernel, *bias)):
        return "its weights depend on the input"
    x, padding = _unpadded(site, geometry.padding, NHWC)
    geometry = geometry._replace(padding=padding)
    filters = kernel.shape[3]
    offset = bias[0].constant.astype(float) if bias else np.zeros(filters)
    return Match(Conv(kernel.constant, np.ones(filters), offset, geometry, precision, activation), (x,), NHWC, NHWC)


def _unpadded(
    site: MatchSite, padding: Sequence[Sequence[int]], order: Order
) -> tuple[Value, tuple[tuple[int, int], ...]]:
    """Returns a convolution's input and its padding, after merging a preceding zero `jnp.pad` into that padding."""
    x = site.inputs[0]
    total = np.array(padding)
    if (pad := site.before("pad")) and pad.inputs[1].constant == 0:
        widths = np.array(permuted(pad.params["padding_config"], order))  # before, after and between, for N, H, W, C
        if widths.min() >= 0 and not widths[[0, 3]].any() and not widths[:, 2].any():
            x = pad.inputs[0]
            total = total + widths[1:3, :2]
    return x, tuple((before, after) for before, after in total.tolist())


def _lax_convolution(site: MatchSite) -> Answer:
    kernel = _kernel_of(site)
    numbers = site.params["dimension_numbers"]
    is_cropped = np.min(site.params["padding"]) < 0
    if set(site.params["lhs_dilation"]) != {1} or site.params["batch_group_count"] != 1 or is_cropped:
        return "it is transposed, or has batch groups or negative padding"
    if kernel.constant is None:
        return "its weights depend on the input"
    # Each spec lists its axes as N, C, H, W, or as O, I, H, W.
    order, output_order = (permuted(spec, (0, 2, 3, 1)) for spec in (numbers.lhs_spec, numbers.out_spec))
    weights = kernel.constant.transpose(permuted(numbers.rhs_spec, (2, 3, 1, 0)))
    x, padding = _unpadded(site, site.params["padding"], order)
    strides, dilation = (tuple(map(int, site.params[name])) for name in ("window_strides", "rhs_dilation"))
    geometry = Geometry(strides, padding, dilation, site.params["feature_group_count"])
    filters = weights.shape[3]
    op = Conv(weights, np.ones(filters), np.zeros(filters), geometry, site.params["precision"])
    return Match(op, (x,), order, output_order)
