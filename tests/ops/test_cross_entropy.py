import jax
import numpy as np
from scipy import special

from jdl.ops._targets import cross_entropy


def test_its_series_is_exact_to_rounding_over_the_whole_range():
    logits = np.linspace(-80, 80, 20001, dtype=np.float32)
    np.testing.assert_allclose(cross_entropy(logits, 0.0), np.logaddexp(0, logits.astype(float)), 5e-7)
    slopes = jax.grad(lambda x: cross_entropy(x, 0.0).sum())(logits)
    np.testing.assert_allclose(slopes, special.expit(logits.astype(float)), 1e-6)
