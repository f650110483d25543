"""The compiled steps of training. Weights travel as a few long vectors, so that the optimiser is a few loops."""

import functools
import itertools
import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jdl import nn
from jdl._base.detector import require_spec
from jdl._base.errors import JdlError
from jdl._modules.submodules import layers_of
from jdl._modules.tensors import is_key
from jdl._modules.trainable import blank_filters, kernels, trainable
from jdl._modules.wrapping import variables_of
from jdl.data import Batch
from jdl.training._hosts import Hosts
from jdl.training._recipes import Pace, Recipe
from jdl.training._settings import Frozen, Settings

T = TypeVar("T")
Vector = jax.Array | np.ndarray
Terms = dict[str, jax.Array]


class WeightVectors(NamedTuple):
    parameters: Vector  # those that are trained
    statistics: Vector


class State(NamedTuple):
    weights: WeightVectors
    average: WeightVectors
    frozen: Vector
    others: list[Vector]  # variables of other kinds, such as random keys
    optimizer: list[Vector]


class Masks(NamedTuple):
    """Each has an entry for every parameter that is trained."""

    kernels: Vector
    blank: Vector  # the filters of new classes


class Packing:
    """Converts between a tree of arrays and one float32 vector."""

    def __init__(self, tree: nnx.State) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._kinds = [(leaf.shape, leaf.dtype) for leaf in leaves]
        self._ends = list(itertools.accumulate(leaf.size for leaf in leaves))

    def pack(self, tree: object, xp: ModuleType = jnp) -> Vector:
        # The last number is padding, so that there is something to join even if the tree is empty.
        return xp.concatenate(
            [*(xp.ravel(xp.asarray(leaf, "f4")) for leaf in jax.tree.leaves(tree)), xp.zeros(1, "f4")]
        )

    def unpack(self, vector: Vector, xp: ModuleType = jnp) -> nnx.State:
        parts = zip(xp.split(vector, self._ends)[:-1], self._kinds, strict=True)
        return jax.tree.unflatten(self._structure, [part.reshape(shape).astype(kind) for part, (shape, kind) in parts])


class Engine:
    def __init__(self, model: nnx.Module, recipe: Recipe, settings: Settings, hosts: Hosts) -> None:
        self._model = model
        self._recipe = recipe
        self._settings = settings
        self._hosts = hosts
        self._spec = require_spec("train", model)
        learner, is_frozen = _in_training_mode(model, settings.freeze)
        self._filters = (is_frozen, nnx.Param, nnx.BatchStat, ...)
        self._graph, *self._initial = nnx.split(learner, *self._filters)
        self._frozen, self._parameters, self._statistics = map(Packing, self._initial[:3])
        if not jax.tree.leaves(self._initial[1]):
            raise JdlError("train: every parameter is frozen")
        self._masks = hosts.replicate(self._masks_of(nnx.state(learner, *self._filters)[1], learner))
        self._gradient = jax.jit(self._gradient_of, out_shardings=hosts.replicated, static_argnums=5)
        self._update = jax.jit(self._updated, out_shardings=hosts.replicated)

    def _masks_of(self, parameters: nnx.State, model: nnx.Module) -> Masks:
        blank = blank_filters(model)
        variables = variables_of(model)
        flags = nnx.map_state(lambda path, _: blank.get(id(variables.get(path)), False), parameters)
        vectors = []
        for tree in (kernels(parameters), flags):
            pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(parameters), strict=True)
            vectors.append(self._parameters.pack([np.broadcast_to(flag, leaf.shape) for flag, leaf in pairs], np))
        return Masks(*(vector.astype(bool) for vector in vectors))

    def initial_state(self) -> State:
        """Returns the state before the first step, as NumPy arrays."""
        frozen, parameters, statistics, others = self._initial
        weights = WeightVectors(self._parameters.pack(parameters, np), self._statistics.pack(statistics, np))
        optimizer = jax.jit(lambda vector: _plain(self._optimizer(vector).init(vector)))(weights.parameters)
        return jax.device_get(State(weights, weights, self._frozen.pack(frozen, np), _plain(others), optimizer))

    def step(
        self, state: State, parts: Sequence[Batch], number: int, rate: float, pace: Pace
    ) -> tuple[State, dict[str, float], bool]:
        """Makes one update. Returns the new state, the terms of the loss, and whether the state is finite."""
        weights = state.weights
        others = state.others
        total = None
        for index, part in enumerate(parts):
            seen = np.float32(((number - 1) * len(parts) + index + 1) * self._recipe.batch_size // len(parts))
            found, statistics, others = self._gradient(
                weights, state.frozen, others, self._hosts.shard(self._evened(part)), seen, pace.keeps_statistics
            )
            total = found if total is None else _add(total, found)
            weights = weights._replace(statistics=statistics)
        factors = np.array(
            [1 / len(parts), rate * pace.trained, rate * pace.blank, self._recipe.averaging(number)], np.float32
        )
        state, *news = self._update(state._replace(weights=weights, others=others), total, self._masks, factors)
        terms, finite = jax.device_get(news)
        return state, {name: float(value) for name, value in terms.items()}, bool(finite)

    def _evened(self, batch: Batch) -> Batch:
        """Pads the truths to the longest of any host, since a stream's room for objects may grow."""
        if not (lacking := int(self._hosts.highest(batch.labels.shape[1])[0]) - batch.labels.shape[1]):
            return batch
        truths = [
            np.pad(each, [(0, 0), (0, lacking), *[(0, 0)] * (each.ndim - 2)], constant_values=-(each is batch.labels))
            for each in batch[1:]
        ]
        return type(batch)(batch.images, *truths)

    def model_with(self, weights: WeightVectors, state: State) -> nnx.Module:
        """Returns an eval-mode model with these weights, on this host."""
        weights, frozen, others = jax.device_get((weights, state.frozen, state.others))
        model = nnx.clone(self._model)
        nnx.update(model, *jax.device_put(self._states(weights, frozen, others, np)))
        model.eval()
        return model

    def _states(
        self, weights: WeightVectors, frozen: Vector, others: list[Vector], xp: ModuleType = jnp
    ) -> tuple[nnx.State, ...]:
        return (
            self._frozen.unpack(frozen, xp),
            self._parameters.unpack(weights.parameters, xp),
            self._statistics.unpack(weights.statistics, xp),
            _with_keys(others, like=self._initial[3]),
        )

    def _gradient_of(
        self,
        weights: WeightVectors,
        frozen: Vector,
        others: list[Vector],
        batch: Batch,
        seen: jax.Array,
        keeps_statistics: bool,
    ) -> tuple[tuple[jax.Array, Terms], Vector, list[Vector]]:
        spec = self._spec
        x = jnp.asarray(batch.images, jnp.bfloat16 if self._settings.bfloat16 else jnp.float32)

        def loss(parameters: jax.Array) -> tuple[jax.Array, tuple[Terms, Vector, list[Vector]]]:
            states = self._states(weights._replace(parameters=parameters), frozen, others)
            model = nnx.merge(self._graph, *states, copy=True)
            if keeps_statistics:
                model.set_attributes(use_running_average=True, raise_if_not_found=False)
            outputs = (nn.LowMemory(model) if self._settings.low_memory else model)(x)
            terms = self._recipe.loss(outputs, batch.boxes, batch.labels, spec.input_shape[:2], seen, *batch[3:])
            _, _, statistics, rest = nnx.state(model, *self._filters)
            return sum(terms.values(), jnp.float32(0)), (terms, self._statistics.pack(statistics), _plain(rest))

        gradient, (terms, statistics, rest) = jax.grad(loss, has_aux=True)(weights.parameters)
        return (gradient, terms), statistics, rest

    def _updated(
        self, state: State, total: tuple[jax.Array, Terms], masks: Masks, factors: jax.Array
    ) -> tuple[State, Terms, jax.Array]:
        share, rate, blank_rate, kept = factors
        gradient, terms = jax.tree.map(lambda each: each * share, total)
        parameters = state.weights.parameters
        optimizer = self._optimizer(masks.kernels)
        with jax.numpy_dtype_promotion("standard"):  # optax's Adam fails under "strict"
            before = _with_keys(state.optimizer, like=jax.eval_shape(optimizer.init, parameters))
            change, after = optimizer.update(gradient, before, parameters, value=sum(terms.values()))
        change = jnp.where(masks.blank, blank_rate, rate) * change
        weights = state.weights._replace(parameters=parameters + change)
        average = jax.tree.map(lambda old, new: new + kept * (old - new), state.average, weights)
        finite = jnp.array([jnp.isfinite(each).all() for each in jax.tree.leaves((weights, terms))]).all()
        return state._replace(weights=weights, average=average, optimizer=_plain(after)), terms, finite

    def _optimizer(self, kernels: Vector) -> optax.GradientTransformationExtraArgs:
        if self._settings.optimizer is None:
            return optax.with_extra_args_support(self._recipe.optimizer(jnp.asarray(kernels)))
        own = optax.with_extra_args_support(self._settings.optimizer)
        unpack = self._parameters.unpack

        def update(
            gradient: Vector, state: optax.OptState, parameters: Vector, value: jax.Array
        ) -> tuple[Vector, optax.OptState]:
            try:
                change, state = own.update(unpack(gradient), state, unpack(parameters), value=value)
            except TypeError as error:  # as from a line search, which must evaluate the loss again
                raise JdlError(f"train: the optimizer gets gradients, parameters and `value` alone: {error}") from error
            return self._parameters.pack(change), state

        return optax.GradientTransformationExtraArgs(lambda parameters: own.init(unpack(parameters)), update)


@jax.jit
def _add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def _in_training_mode(model: nnx.Module, freeze: Frozen) -> tuple[nnx.Module, nnx.filterlib.Filter]:
    """A copy of the model, and the filter of its frozen parameters."""
    root = trainable(model).root
    chosen = nnx.filterlib.to_predicate(_filter(functools.reduce(getattr, root, model), freeze))
    is_frozen = nnx.All(nnx.Param, lambda path, node: chosen(path[len(root) :], node))
    learner = nnx.clone(model)
    learner.train()
    for path, node in nnx.iter_modules(learner):
        if "use_running_average" in vars(node) and is_frozen((*path, "scale"), vars(node).get("scale")):
            node.set_attributes(use_running_average=True)
    if freeze and not jax.tree.leaves(nnx.state(learner, is_frozen)):
        raise JdlError(f"train: freeze={freeze!r} matches no parameter")
    return learner, is_frozen


def _filter(model: nnx.Module, freeze: Frozen) -> nnx.filterlib.Filter:
    """A number of first layers, or submodules' paths, as an NNX filter."""
    if not freeze:
        return False
    if isinstance(freeze, numbers.Integral):
        layers = layers_of(model, (1, *require_spec("train", model).input_shape)).layers
        if not 0 <= int(freeze) < len(layers):
            raise JdlError(f"train: freeze must be from 0 to {len(layers) - 1}, not {freeze}")
        paths = {layer.path for layer in layers[: int(freeze)]}
        return lambda path, _: any(path[:length] in paths for length in range(len(path)))
    if isinstance(freeze, list | tuple):
        return nnx.Any(*(_filter(model, each) for each in freeze))
    if not isinstance(freeze, str):
        return freeze
    # To NNX a string is a variable's tag.
    named = nnx.Any(freeze, lambda path, _: f"{'.'.join(map(str, path))}.".startswith(f"{freeze}."))
    if not jax.tree.leaves(nnx.state(model, nnx.All(nnx.Param, named))):
        raise JdlError(f"train: freeze={freeze!r} matches no parameter; jdl summary lists the layers")
    return named


def _plain(tree: object) -> list[Vector]:
    """Returns the leaves, with random keys as integers, which NumPy can hold."""
    return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]


def _with_keys(leaves: list[Vector], like: T) -> T:
    examples, structure = jax.tree.flatten(like)
    wrapped = [
        jax.random.wrap_key_data(jnp.asarray(leaf), dtype=example.dtype) if is_key(example) else leaf
        for leaf, example in zip(leaves, examples, strict=True)
    ]
    return jax.tree.unflatten(structure, wrapped)
