import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from tfprobopt.ops import bivariate_normal_cdf

limits, correlations = st.floats(-8, 8), st.floats(-1, 1)


def test_matches_owens_formula_also_near_the_diagonals_and_extreme_correlations():
    random, size = np.random.default_rng(0), 20_000
    h = 2 * random.normal(size=size)
    k = h * random.choice([-1, 1], size) + random.normal(size=size) * 10 ** random.uniform(
        -11, 1, size
    )
    rho = random.choice([-1, 1], size) * (1 - 10 ** random.uniform(-8, 0, size))
    root = np.sqrt((1 - rho) * (1 + rho))
    expected = (stats.norm.cdf(h) + stats.norm.cdf(k) - (h * k < 0)) / 2
    expected -= special.owens_t(h, (k - rho * h) / (h * root))
    expected -= special.owens_t(k, (h - rho * k) / (k * root))
    np.testing.assert_allclose(bivariate_normal_cdf(h, k, rho), expected, rtol=0, atol=1e-10)


def test_matches_tensorflow_probability_on_the_diagonal():
    h, rho = np.meshgrid(np.linspace(-3, 3, 13), np.linspace(0, 0.99, 12))
    expected = stats.norm.cdf(h) - 2 * tfp.math.owens_t(h, np.sqrt((1 - rho) / (1 + rho)))
    np.testing.assert_allclose(bivariate_normal_cdf(h, h, rho), expected, rtol=0, atol=1e-8)


@given(limits, limits, st.floats(-0.99, 0.99))
def test_matches_integration_of_the_conditional(h, k, rho):
    def density(x):
        return stats.norm.pdf(x) * stats.norm.cdf((k - rho * x) / np.sqrt(1 - rho**2))

    expected, _ = integrate.quad(density, -10, h, epsabs=1e-13, limit=200)
    assert float(bivariate_normal_cdf(h, k, rho)) == pytest.approx(expected, abs=1e-10)


@given(limits, limits, correlations)
def test_limits_have_closed_forms(h, k, rho):
    first, second = stats.norm.cdf([h, k])
    found = bivariate_normal_cdf(
        [h, h, h, np.inf, np.inf, -np.inf, h],
        [k, k, np.inf, k, np.inf, np.inf, -np.inf],
        [1, -1, *[rho] * 5],
    )
    expected = [min(first, second), max(first + second - 1, 0), first, second, 1, 0, 0]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


def test_broadcasts_keeps_the_dtype_and_compiles():
    h, k = tf.constant([[0.0], [1.0]]), tf.constant([-1.0, 0.0, 2.0])
    found = tf.function(bivariate_normal_cdf, jit_compile=True)(h, k, 0)
    assert found.dtype == tf.float32
    np.testing.assert_allclose(found, stats.norm.cdf(h) * stats.norm.cdf(k), atol=1e-7)


def test_invalid_arguments_give_nan():
    assert np.isnan(bivariate_normal_cdf([0, np.nan, 0], 0, [1.5, 0.5, np.nan])).all()
