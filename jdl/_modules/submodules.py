"""The layers of any NNX module: the calls of its submodules, found by tracing it once.

A layer is one array that a submodule returned. It includes whatever the model computes between the earlier layers
and that submodule's arguments, so the layers alone make up the whole forward pass.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax.extend.core import JaxprEqn, Literal, Var, get_opaque_trace_state

from jdl._backend import dispatch
from jdl._backend.equations import Atom, flops, interpret
from jdl._backend.jax_internals import opened
from jdl._base.errors import closest, warn
from jdl._modules.layers import INPUT, Cost, Layer, Layers, Shape
from jdl._modules.protocols import HasActivation, HasAliases, HasKernel
from jdl._modules.wrapping import as_module, variables_of


@functools.singledispatch
def layers_of(model: Any, input_shape: Shape) -> Layers:
    """Lists the layers for inputs of this NHWC shape. A file format registers its own layers here."""
    return Submodules(model, input_shape)


class _Call(NamedTuple):
    path: PathParts
    # Rebuilds the call from its traced arguments and makes it. None if the module called other submodules.
    repeat: Callable[[Any, Sequence[Any]], Any] | None
    arguments: list[jax.Array]
    results: list[jax.Array]


class Submodules(Layers):
    def __init__(self, model: Any, input_shape: Shape) -> None:
        self._model = nnx.clone(as_module(model))
        self._model.eval()
        calls: list[_Call] = []

        def traced_arrays(x: jax.Array) -> list[Any]:
            calls.extend(_calls(nnx.clone(self._model), x))
            return [(call.arguments, call.results) for call in calls]

        with dispatch.plain_convolutions(True):
            traced = jax.make_jaxpr(traced_arrays)(jax.ShapeDtypeStruct(input_shape, np.float32))
        self._jaxpr, self._constants = opened(traced)
        self._makers = {var: index for index, each in enumerate(self._jaxpr.eqns) for var in each.outvars}
        self._producers = {self._jaxpr.invars[0]: INPUT}
        self._outputs: list[tuple[Any, list[int]]] = []  # each layer's variable, and the equations behind it
        self._names = collections.Counter(["input"])
        self.layers = []
        atoms = iter(self._jaxpr.outvars)
        modules = dict(nnx.iter_graph(self._model))
        for call in calls:
            arguments = [next(atoms) for _ in call.arguments]
            self._add(call, modules[call.path], arguments, [next(atoms) for _ in call.results])

    def _add(self, call: _Call, module: nnx.Module, arguments: list[Atom], results: list[Atom]) -> None:
        name = ".".join(map(str, call.path)) or "output"
        self._names[name] += 1
        name += f"#{self._names[name]}" if self._names[name] > 1 else ""
        first = len(self.layers)
        for index, result in enumerate(results):
            wanted = arguments if call.repeat else [result]
            sources, equations = self._behind(wanted)
            prepare = functools.partial(
                _evaluated, [self._jaxpr.eqns[i] for i in equations], self._constants, sources, wanted
            )
            layer = Layer(
                number=first + index,
                name=f"{name}[{index}]" if len(results) > 1 else name,
                kind=type(module).__name__,
                path=call.path,
                sources=tuple(self._producers[var] for var in sources),
                module=module if call.repeat else None,
                call=functools.partial(_output, prepare, call.repeat, index),
            )
            self.layers = [*self.layers, layer]
            self._outputs.append((result, self._behind([result])[1]))
        self._producers |= {var: first + index for index, var in enumerate(results) if not isinstance(var, Literal)}

    def _behind(self, wanted: Sequence[Atom]) -> tuple[list[Var], list[int]]:
        """The earlier layers' variables that these values are computed from, and the equations in between."""
        sources = {}
        equations = set()
        waiting = list(wanted)
        while waiting:
            if isinstance(var := waiting.pop(), Literal):
                continue
            if var in self._producers:
                sources[var] = self._producers[var]
            elif var in self._makers and self._makers[var] not in equations:
                equations.add(self._makers[var])
                waiting += self._jaxpr.eqns[self._makers[var]].invars
        return sorted(sources, key=sources.__getitem__), sorted(equations)

    def costs(self) -> list[Cost]:
        """A weight or an equation that several layers share counts for the first."""
        costs = []
        counted_weights = set[int]()
        counted_equations = set[int]()
        modules = dict(nnx.iter_graph(self._model))
        for layer, (var, equations) in zip(self.layers, self._outputs, strict=True):
            variables = variables_of(modules[layer.path]).values()
            weights = [
                each
                for each in variables
                if isinstance(each, nnx.Param | nnx.BatchStat) and id(each) not in counted_weights
            ]
            new = [self._jaxpr.eqns[index] for index in equations if index not in counted_equations]
            costs.append(Cost(var.aval.shape[1:], sum(each.size for each in weights), flops(new)))
            counted_weights.update(map(id, weights))
            counted_equations.update(equations)
        return costs

    def number_of(self, key: str, where: str) -> int | None:
        numbers = {str(layer.name): layer.number for layer in self.layers}
        key = self._model.layer_aliases.get(key, key) if isinstance(self._model, HasAliases) else key
        if key not in numbers:
            near = closest(key, numbers)
            warn(
                where,
                "is no layer's name, and is not compared; "
                + (f"did you mean {near!r}?" if near else "jdl.summarize lists them"),
            )
        return numbers.get(key)


def _calls(model: Any, x: jax.Array) -> list[_Call]:
    """Runs the model and returns its submodules' calls, in the order in which they end. It modifies the model."""
    calls: list[_Call] = []
    top = get_opaque_trace_state()

    def record(node: nnx.Module, path: PathParts) -> None:
        plain: Any = type(node)

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            before = len(calls)
            result = plain.__call__(self, *args, **kwargs)
            # What a submodule computes inside a transform, such as a scan, has no value outside it.
            if self is node and get_opaque_trace_state() == top:
                arguments, repeat = _repeatable(args, kwargs) if len(calls) == before else ([], None)
                calls.append(_Call(path, repeat, arguments, _arrays(result)))
            return result

        object.__setattr__(node, "__class__", type(plain)(plain.__name__, (plain,), {"__call__": call}))

    nodes = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module) and callable(node)]
    # A block that names its activation, as ConvBlock does, is one layer: its parts run fused.
    blocks = {path for path, node in nodes if isinstance(node, HasKernel) and isinstance(node, HasActivation)}
    for path, node in nodes:
        if not any(path[:length] in blocks for length in range(len(path))):
            record(node, path)
    model(x)
    return calls


def _arrays(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _repeatable(args: Any, kwargs: Any) -> tuple[list[Any], Callable[[Any, Sequence[Any]], Any]]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]  # None is never a leaf

    def repeat(module: Any, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        args, kwargs = jax.tree.unflatten(structure, [next(remaining) if leaf is None else leaf for leaf in others])
        return module(*args, **kwargs)

    return _arrays(leaves), repeat


def _output(prepare: Callable[..., list[Any]], repeat: Any, index: int, module: Any, *sources: Any) -> Any:
    values = prepare(*map(jax.device_put, sources))
    return values[0] if repeat is None else _arrays(repeat(module, values))[index]


def _evaluated(
    equations: Sequence[JaxprEqn],
    constants: dict[Any, Any],
    sources: Sequence[Any],
    wanted: Sequence[Atom],
    *arrays: jax.Array,
) -> list[jax.Array]:
    values = constants | {var: array.astype(var.aval.dtype) for var, array in zip(sources, arrays, strict=True)}
    return interpret(equations, values, wanted)
