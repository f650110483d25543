"""Damaged cfgs and weights give a model that saves as it loaded, or a JdlError."""

import random
import struct

import pytest

from tests.fuzz import harness


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.exhaustive
def test_mutated_cfgs(tmp_path, seed):
    generator, loaded = random.Random(seed), 0
    for _ in range(40):
        cfg = harness.mutated(generator.choice(harness.SEEDS), generator)
        dialect = generator.choice(["alexeyab", "alexeyab", "pjreddie"])
        loaded += harness.exercise(cfg, b"", 0, dialect, tmp_path) is not None
    assert 5 < loaded < 35


def test_mutated_weights(tmp_path):
    cfg = b"[net]\nheight=2\nwidth=3\nchannels=1\n[conv]\nbatch_normalize=1\n[conn]\noutput=2"
    generator, loaded = random.Random(0), 0
    for _ in range(60):
        version = [generator.choice([0, 0, 1, 2, 1001, -1]) for _ in range(3)]
        start = struct.pack("<3i", *version) + generator.randbytes(generator.randrange(40))
        surplus = generator.choice([0, 0, -4, -56, -60, generator.randrange(-100, 9)])
        loaded += (
            harness.exercise(cfg, start, surplus, generator.choice(["alexeyab", "pjreddie"]), tmp_path) is not None
        )
    assert 3 < loaded < 50
