"""The module that wires a cfg's layers together."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jdl._base import checks
from jdl._base.detector import DetectorSpec, InputSpec, ModelInfo
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.model import Model
from jdl.darknet._building import build_layers, rngs_for_shapes, size_advice
from jdl.darknet._config import Config, edited
from jdl.darknet._header import NEW_HEADER
from jdl.darknet._loss import FineTuningLoss
from jdl.darknet.sections.dense import Connected, Local
from jdl.darknet.sections.heads import Head, Region, YoloSection


class Network(Model):
    """A Darknet network, as `load` returns it. It takes [N, H, W, C] in [0, 1], at any size that fits.

    Attributes:
        layers: one module for each section after [net], at Darknet's index.
        fresh_layers: the indices of the layers whose weights were drawn at random, and not read from a file.
        class_names: what `jdl.for_inference` passes on to detections. `jdl.load` and `jdl.train` set them,
            and so may you.

    Example:
        >>> model = jdl.load("demo")
        >>> [head.shape for head in model(jnp.zeros((2, 64, 96, 3)))]
        [(2, 4, 6, 24)]
    """

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        built = build_layers(config, rngs)
        self.layers = nnx.List([each.module for each in built])
        self.fresh_layers: tuple[int, ...] = ()
        self.class_names: tuple[str, ...] | None = None
        self._config = config
        self._header = NEW_HEADER
        self._shapes = tuple(each.shape for each in built)
        self._flops = tuple(each.flops for each in built)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The cfg's (height, width, channels)."""
        return self._config.net.shape

    @property
    def classes(self) -> int | None:
        """The number of classes of the last head; None if it has no detection head."""
        heads = self._heads()
        return heads[-1].classes if heads else None

    def _heads(self) -> list[Head]:
        return [layer.section for layer in self._config.layers if isinstance(layer.section, Head)]

    @property
    def detector_spec(self) -> DetectorSpec | None:
        """How `jdl.detect` and `jdl.train` use this network; None if it has no detection head."""
        heads = self._heads()
        if not heads:
            return None
        alexeyab = self._config.dialect == "alexeyab"
        return DetectorSpec(
            **vars(self._config.net.input_spec(self._config.dialect)),
            decode=_HeadsDecoder(tuple(heads), self._config.dialect),
            loss=FineTuningLoss(self._config)
            if all(isinstance(head, YoloSection | Region) for head in heads)
            else None,
            distance_exponent=heads[-1].distance_exponent() if alexeyab else None,
        )

    @detector_spec.setter  # type: ignore[override]
    def detector_spec(self, spec: DetectorSpec) -> None:
        """The spec comes from the cfg, so the keys of [net] change, and every file of the model keeps them."""
        config, pixels = self._config, InputSpec.__annotations__
        own = vars(self.detector_spec) if self.detector_spec else {}
        if fixed := [name for name, value in vars(spec).items() if name not in pixels and value != own.get(name)]:
            raise JdlError(f"{config.path}: only its input's size and pixels can change, not its {fixed[0]}")
        config = edited(config, {-1: config.net.changes_for(spec, config.dialect)})
        if config.net.shape != self.input_shape:
            resized = nnx.eval_shape(lambda: Network(config, rngs=rngs_for_shapes()))
            self._shapes, self._flops = resized._shapes, resized._flops
        self._config = config

    def model_info(self) -> ModelInfo:
        """Returns what the rest of jdl asks of a model."""
        return ModelInfo(self.detector_spec, self.class_names, self.input_shape)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the raw input of each head, or, with no heads, the last layer's output alone."""
        wanted = output_layers(self._config)
        outputs = self._run(x, wanted)
        return tuple(outputs[index] for index in wanted)

    def activations(self, x: jax.Array) -> dict[int, jax.Array]:
        """Returns what each of Darknet's layers would hold, in NHWC, by index."""
        return self._run(x, range(len(self.layers)))

    def _run(self, x: jax.Array, wanted: Collection[int]) -> dict[int, jax.Array]:
        x = checks.floats(self._config.path, "the input", x, "NHWC")
        if x.shape[3] != self.input_shape[2]:
            raise ShapeError(
                f"{self._config.path}: the input must be [N, H, W, {self.input_shape[2]}], not {list(x.shape)}"
            )
        last_use = {source: layer.number for layer in self._config.layers for source in layer.sources}
        outputs = {-1: x}
        for layer, module in zip(self._config.layers, self.layers, strict=True):
            if layer.number not in wanted and layer.number not in last_use:
                continue
            try:
                outputs[layer.number] = module(*(outputs[source] for source in layer.sources))
            except ShapeError as error:
                tied = isinstance(layer.section, Connected | Local)  # only the cfg's own size will do
                advice = "" if tied else size_advice(self._config, x.shape[1:3])
                raise ShapeError(f"{layer}: {error}{advice}") from None
            for source in set(layer.sources):
                if last_use[source] == layer.number and source not in wanted:
                    del outputs[source]
        return {index: outputs[index] for index in wanted}


def require_network(op: str, model: object) -> Network:
    if not isinstance(model, Network):
        raise JdlError(f"{op}: model must be what jdl.darknet.load returned, not {type(model).__name__}")
    return model


def output_layers(config: Config) -> list[int]:
    heads = [layer.sources[0] for layer in config.layers if isinstance(layer.section, Head)]
    return heads or [len(config.layers) - 1]


@dataclasses.dataclass(frozen=True)
class _HeadsDecoder:
    heads: tuple[Head, ...]
    dialect: str

    def __call__(self, outputs: Sequence[jax.Array], size: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
        if len(classes := {head.classes for head in self.heads}) > 1:
            raise JdlError(f"the heads cannot be pooled, as their numbers of classes differ: {sorted(classes)}")
        pairs = [head.decode(raw, size, self.dialect) for head, raw in zip(self.heads, outputs, strict=True)]
        boxes, scores = (jnp.concatenate(parts, 1) for parts in zip(*pairs, strict=True))
        return boxes, scores

    def score_bounds(self, outputs: Sequence[jax.Array]) -> jax.Array | None:
        """Returns [N, K], which no score of a box exceeds, or None if a head knows no such bound."""
        bounds = [head.score_bounds(raw) for head, raw in zip(self.heads, outputs, strict=True)]
        known = [each for each in bounds if each is not None]
        return jnp.concatenate(known, 1) if len(known) == len(bounds) else None
