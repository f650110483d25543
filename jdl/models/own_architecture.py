"""Opens saved weights of the user's own architecture. The user names the code that builds it; a file never does."""

import pkgutil
import sys
from pathlib import Path

from flax import nnx

from jdl._base.detector import count_classes, info_of
from jdl._base.errors import JdlError
from jdl._base.files import PathLike
from jdl._base.skeleton import Skeleton
from jdl._modules import tensors
from jdl._modules.trainable import Refit, Trainable


def built(reference: str, path: PathLike) -> nnx.Module:
    """Calls the function "module:name", and fills the model that it returns from a .safetensors file."""
    model = _called(reference)
    facts = tensors.stored_facts(path) or tensors.Facts()
    if (spec := info_of(model).spec) and facts.spec and facts.names:
        # Training fitted the heads to a data set, so the function need not know its classes or its task.
        classes, task = len(facts.names) - spec.background, facts.spec.get("task", "detect")
        if (classes, task, facts.keypoints) != (count_classes(model, spec), spec.task, tensors.keypoints_of(model)):
            skeleton = Skeleton(facts.keypoints[0], facts.keypoints[1] == 3) if facts.keypoints else None
            model = Trainable(model).refitted(Refit((None,) * classes, task=task, skeleton=skeleton))
    if facts.is_quantized:
        from jdl.quantization import Quantized  # late, since it needs the data sets and evaluation

        model = Quantized(model)
    tensors.restore(model, path)
    model.eval()
    return model


def _called(reference: str) -> nnx.Module:
    if ":" not in reference:
        raise JdlError(f"--build: write MODULE:FUNCTION, as in my_models:build, not {reference!r}")
    if (here := str(Path.cwd())) not in sys.path:  # as `python -m` does
        sys.path.insert(0, here)
    try:
        model = pkgutil.resolve_name(reference)()
    except Exception as error:  # The user's code may raise anything.
        raise JdlError(f"--build {reference}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nnx.Module):
        raise JdlError(f"--build {reference}: must return an NNX module, not a {type(model).__name__}")
    return model
