"""What the seeded property test and the coverage-guided run share: a mutator, and the promise that it tests."""

import contextlib
import struct
import warnings

import jax
import numpy as np

import jdl
from jdl._backend.activations import FUNCTIONS
from jdl.darknet._config import read_config
from jdl.darknet._options import fields_by_key
from jdl.darknet.sections import BUILT_IN
from tests.support import DATA

SEEDS = [path.read_bytes() for path in sorted(DATA.glob("layers/*/net.cfg")) if path.stat().st_size < 600]
SEEDS += [
    b"[net]\nheight=4\nwidth=6\nchannels=2\n[local]\nfilters=2\nsize=3\npad=1\n[conn]\noutput=28\n"
    b"[detection]\nclasses=2\nside=2\nnum=1\n"
]
KEYS = {name: list(fields_by_key(kind)) for name, kind in BUILT_IN.items()} | {"net": ["height", "width", "channels"]}
SMALL = "0 1 1 2 2 3 4 5 8 -1 -2 -1,-2 0,1".split()
ODD = "-9 1000 65536 2147483647 -2147483647 1e30 1e-50 nan .5 -0.5 0,5 1,, 1,2,3,4 per_channel softmax \u0663".split()

_MAX_FLOATS = 20_000  # a larger model is only summarised


def mutated(cfg, random):
    """Changes a few lines, mostly to something that the reader still has to think about."""
    lines = cfg.split(b"\n")
    for _ in range(random.choice([1, 1, 2, 4])):
        at, dice = random.randrange(len(lines)), random.random()
        headers = [line.strip(b"[]\r").decode("latin-1") for line in lines[: at + 1] if line.startswith(b"[")]
        if dice < 0.65:
            key = random.choice(KEYS.get("".join(headers[-1:])) or ["size"])
            values = list(FUNCTIONS) if key == "activation" else random.choice([SMALL, SMALL, ODD])
            lines.insert(at + lines[at].startswith(b"["), f"{key}={random.choice(values)}".encode())
        elif dice < 0.8:
            lines.insert(at + 1, f"[{random.choice(list(KEYS))}]".encode())
        elif dice < 0.9:
            lines[at] = random.choice(lines)
        else:
            cut = random.randrange(len(lines[at]) + 1)
            lines[at] = lines[at][:cut] + random.randbytes(random.randrange(3))
    return b"\n".join(lines)


def exercise(cfg, start, surplus, dialect, folder):
    """Returns the model, or None for a JdlError. Any other exception is a fault.

    The weights file is sound, but for its first bytes being `start`, and its being `surplus` bytes too long.
    """
    cfg_path, weights_path, copy = folder / "net.cfg", folder / "net.weights", folder / "copy"
    cfg_path.write_bytes(cfg)
    with warnings.catch_warnings(action="ignore", category=jdl.JdlWarning):
        try:
            floats = jdl.darknet.summarize(cfg_path, dialect=dialect).weights_floats
            if floats > _MAX_FLOATS:
                return None
            sound = struct.pack("<iiiq", 0, 2, 0, 0) + np.linspace(0, 1, floats, dtype="<f4").tobytes()
            weights = (start + sound[len(start) :] + bytes(max(surplus, 0)))[: max(len(sound) + surplus, 0)]
            weights_path.write_bytes(weights)
            model = jdl.darknet.load(cfg_path, weights_path, dialect=dialect, partial=surplus % 8 == 4)
        except jdl.JdlError:
            return None
        jdl.darknet.save_weights(model, copy)
        assert copy.read_bytes()[: len(weights) if model.fresh_layers else None] == weights
        jdl.darknet.save_cfg(model, copy)
        again = read_config(copy, dialect)
        assert [layer.section for layer in again.layers] == [layer.section for layer in model._config.layers]
    raw = jax.eval_shape(model, jax.ShapeDtypeStruct((2, *model.input_shape), np.float32))
    if model.detector_spec:
        with contextlib.suppress(jdl.JdlError):  # heads with different classes
            jax.eval_shape(lambda raw: model.detector_spec.decode(raw, model.input_shape[:2]), raw)
    return model
