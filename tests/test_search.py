"""One search, the sequence of searches, and each way in which they can fail."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from test_surrogate import scalar

import tfprobopt
from tfprobopt.linesearch.backtracking import trials
from tfprobopt.linesearch.backtracking.machine import decide
from tfprobopt.linesearch.backtracking.rules import PublishedRule
from tfprobopt.linesearch.backtracking.state import Evaluation, init
from tfprobopt.linesearch.wolfe import Conditions

observe = tf.function(
    lambda *arguments: trials.observe(*arguments, Conditions(0.05, 0.5, 0.3)),
    jit_compile=True,
)


def run_search(line, noise=(0.0, 0.0)):
    """Returns the positions evaluated; the last is the accepted one."""
    state, visited = trials.begin(*map(scalar, noise)), []
    while True:
        visited.append(float(state.position))
        state, accepted = observe(state, *map(scalar, line(visited[-1])))
        if accepted:
            return visited


def parabola(minimum):
    return lambda t: (t * t / (2 * minimum) - t, t / minimum - 1)


@given(st.floats(0.01, 30), st.floats(0, 0.5), st.floats(0.5, 3))
def test_without_noise_it_finds_a_wolfe_point(minimum, ripple, frequency):
    def line(t):
        value, slope = parabola(minimum)(t)
        phase = frequency * t / minimum
        bump = ripple * minimum * (1 - np.cos(phase)) / frequency
        return value + bump, slope + ripple * np.sin(phase)

    t = run_search(line)[-1]
    value, slope = line(t)
    assert value <= -0.05 * t + 1e-5 and slope >= -0.5 - 1e-5


def test_interpolation_is_exact_on_a_parabola():
    assert run_search(parabola(0.2)) == pytest.approx([1, 0.2], abs=1e-6)


def test_extrapolation_doubles_until_the_budget_ends():
    assert run_search(lambda t: (-t, -1.0)) == [1, 2, 4, 8, 16, 32, 64]


def test_a_line_that_proves_uphill_is_left_with_a_tiny_step():
    assert run_search(lambda t: (5 * t, 5.0), noise=(1e-4, 100.0)) == pytest.approx([1, 0.01])


@given(st.integers(0, 10**6), st.floats(-8, 4), st.floats(-8, 4), st.floats(0, 12))
def test_any_observations_end_at_a_positive_step_within_the_budget(seed, first, second, size):
    random = np.random.default_rng(seed)
    visited = run_search(lambda t: random.normal(size=2) * 10**size, (10**first, 10**second))
    assert len(visited) <= 8
    assert 0 < visited[-1] < np.inf


class Machine:
    """Feeds a rule's state machine losses that it makes up."""

    def __init__(self, rule):
        self.rule, self.state = rule, init()

    def feed(self, loss, slope=-0.1, descent=1.0):
        evaluation = Evaluation(*map(scalar, (loss, 1e-4, slope, descent, 1e-4)))
        self.state, decision, _ = decide(self.rule, self.state, evaluation, tf.constant(True))
        return bool(decision.adopted)

    def __getattr__(self, field):
        return float(getattr(self.state, field))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_batch_is_retried_and_a_bad_point_is_left(bad):
    machine = Machine(PublishedRule(initial_step_size=0.03))
    machine.feed(1.0)
    trial = machine.length
    for _ in range(2):
        assert not machine.feed(bad)
        assert machine.length == trial
    assert not machine.feed(bad)
    assert machine.length == 0
    assert machine.feed(1.0)
    assert machine.length == pytest.approx(trial / 10)


def test_a_run_of_bad_batches_does_not_shrink_the_step():
    machine = Machine(PublishedRule(initial_step_size=0.03))
    machine.feed(1.0)
    before = machine.step_size
    for _ in range(20):
        machine.feed(np.nan)
    assert machine.length == 0  # the reported weights are the last resort
    machine.feed(1.0)
    assert machine.step_size == pytest.approx(before)


def test_a_zero_gradient_waits_for_the_next_batch():
    machine = Machine(PublishedRule(initial_step_size=0.03))
    machine.feed(1.0, descent=0.0)
    assert (machine.searching, machine.starts, machine.length) == (0, 0, 0)


def test_the_published_step_grows_by_the_factor_and_is_reset_when_it_strays():
    rule, state = PublishedRule(extrapolation=1.5), init()
    for accepted, expected in [(2.0, 3.0), (1e-4, 0.950005)]:
        state = state._replace(mean_step_size=scalar(1.0), accepted_step_size=scalar(accepted))
        assert float(rule.on_accept(state).step_size) == pytest.approx(expected)


def test_the_published_rule_descends_on_a_noise_free_problem(capsys):
    x, y = np.tile([1.0, 3.0], (2, 1)), np.full(2, 5.0)
    model = keras.Sequential([keras.layers.Dense(1, "softplus")])
    model.compile(tfprobopt.ProbLineSearchSGD(rule="published", initial_step_size=0.03), "mse")
    losses = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: losses.append(float((model(x)[0, 0] - 5) ** 2))
    )
    model.fit(x, y, epochs=40, callbacks=[note])
    assert np.all(np.diff(losses) <= 1e-10) and losses[-1] < 1e-6
    assert "step_size" in (bar := capsys.readouterr().out) and "evaluations_per_search" in bar
