"""The default rule against its description, and on evaluations that are made up."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_surrogate import oracle, scalar

import tfprobopt
from tfprobopt.linesearch.default import bound, rule
from tfprobopt.linesearch.default.averaging import AT_SAFE, AT_TRIAL
from tfprobopt.linesearch.default.evaluation import Evaluation

SEARCHES = [tfprobopt.ProbLineSearchSGD, tfprobopt.ProbLineSearchRMSprop]


def rms(vector):
    return np.sqrt(np.mean(vector**2))


def chance_of_decrease(losses, descent, new_losses, new_slope, alpha, slack):
    deviations = np.abs(losses - losses.mean())
    value_noise = losses.var(ddof=1) / len(losses) / (alpha * descent) ** 2
    noise = np.array([value_noise, np.sum(deviations**2) / np.sum(deviations) ** 2])
    data = [0, (new_losses.mean() - losses.mean()) / (alpha * descent), -1, new_slope / descent]
    ends = [(0, 0), (1, 0), (0, 1), (1, 1)]
    belief, covariance = oracle(ends, data, np.repeat(noise, 2), ends)
    decrease = np.array([1, -1, 0.05, 0])
    margin = decrease @ belief + slack / (alpha * descent)
    return stats.norm.cdf(margin / np.sqrt(decrease @ covariance @ decrease))


def default_rule_by_hand(batches, weights, rmsprop):
    """The documented rule on least squares, for as long as the loss falls and nothing is clipped.

    It keeps all three sequences, where the package keeps an offset.
    """

    def evaluate(w, x, y):
        residuals = x @ w - y
        return residuals**2, 2 * residuals[:, None] * x

    mean = lead = point = before = weights
    square = spread = descent = peak = late = variance = fresh = 0
    fresh_square = coherence = agreement = last_descent = slope = 0
    boost = 1
    losses, gradients = evaluate(point, *batches[0])
    history, binding, boosts = [], [], []
    for t, batch in enumerate(batches[1:], 1):
        gradient = gradients.mean(0)
        square += max(5 / (t + 4), 0.001) * (gradient**2 - square)
        direction = -gradient / (
            np.sqrt(square) + 0.03001 * np.sqrt(square).mean() if rmsprop else 1
        )
        spread += max(1 / t, 0.03 if rmsprop else 0.05) * (losses.std() - spread)
        descent += max(1 / t, 0.03 if rmsprop else 0.05) * (-direction @ gradient - descent)
        ambition = (50 if rmsprop else 80) / np.sqrt(t + 100)

        history.append(losses.mean())
        late += 4 / (t + 3) * (losses.mean() - late)
        variance += 4 / (t + 3) * (losses.var() - variance)
        progress = (np.mean(history) - late) / np.sqrt(variance) - (len(losses) * t) ** -0.5
        evidence = np.clip(max(10 * progress, 4 * (fresh / descent - 0.5)), (1 + t / 30) ** -2, 1)
        typical = 1 if rmsprop else np.sqrt(square.mean())
        peak = max(rms(direction), peak * (1 - 3 / (t + 4)))
        scale = rms(weights) ** 0.25 * max(rms(weights), rms(before)) ** 0.75
        cautious = max(0.01 * scale, 0.001) / max(typical, peak / (3 if rmsprop else 2.25))
        boldest = 0.08 * ambition * scale / max(typical, peak)
        limit = max(cautious, evidence * boldest)
        rate = ambition * (len(losses) / 128) ** (1 / 3) * spread / descent
        binding.append(limit < rate)

        if t == 1:
            guess = 0.03 * np.hypot(losses.mean(), losses.std()) / descent
            wanted, goal = min(guess, 0.05 * cautious), guess + 0.5 * rmsprop * spread / descent
        else:  # with one tensor, its slope is the whole one
            relative = -slope / np.sqrt(last_descent * (-direction @ gradient))
            fresh_square += max(1 / (t - 1), 0.1) * (relative**2 - fresh_square)
            standard = relative / np.sqrt(fresh_square)
            coherence += max(1 / (t - 1), 0.1) * (standard**2 - coherence)
            most = np.interp(1 / fresh_square, [50, 500], [1, 30]) ** min((t - 2) / 16, 1)
            agreement = max(agreement + 0.15 * (standard - 0.25), 0)
            boost = np.clip(
                (0.1 + 12 / (t + 29)) / np.sqrt(max(coherence, 1) * fresh_square), 1, most
            )
            boost *= np.exp(agreement)
        last_descent = -direction @ gradient
        wanted = min(max(wanted, 0.003 * spread / descent), 0.2 * max(cautious, boldest))
        alpha = min(wanted, 0.2 * limit)
        share = np.clip(alpha / min(rate, limit), 0.005, 0.2)
        recency, before = 3 / (t + 2), mean
        step = alpha / (recency + (1 - recency) * share)
        boosts.append(max(min(boost, limit / step), 1) if rmsprop else 1)
        lead = lead + step * boosts[-1] * direction
        mean = mean + recency * (lead - mean)
        point = mean + share * (lead - mean)

        old = losses, -gradient @ direction
        losses, gradients = evaluate(point, *batch)
        slope = gradients.mean(0) @ direction
        fresh += 0.1 * (-slope - fresh)
        chance = chance_of_decrease(*old, losses, slope, alpha, 0.1 * spread)
        if wanted < goal and chance > 0.9:
            wanted, goal = min(3 * wanted, goal), goal * (3 * wanted < goal)
        else:
            wanted, goal = wanted * np.exp((0.5 + 50 / (t + 50)) * (chance - 0.97)), 0
    assert max(boosts) > 1.2 or not rmsprop
    return mean, alpha, binding


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("optimizer", SEARCHES)
def test_the_default_rule_matches_its_description(optimizer):
    random = np.random.default_rng(3)
    x = random.normal(size=(40 * 16, 60))
    y = x.sum(1) + 0.05 * random.normal(size=len(x))
    model = keras.Sequential([keras.Input((60,)), keras.layers.Dense(1, use_bias=False)])
    start = random.normal(1, 0.6, 60)
    model.set_weights([start[:, None]])
    model.compile(optimizer(), "mse")
    history = model.fit(x, y, batch_size=16, shuffle=False, verbose=0).history

    batches = list(zip(np.split(x, 40), np.split(y, 40)))
    rmsprop = optimizer is tfprobopt.ProbLineSearchRMSprop
    weights, alpha, binding = default_rule_by_hand(batches, start, rmsprop)
    assert any(binding) and not all(binding)
    assert history["evaluations_per_search"] == [1]
    assert history["step_size"] == pytest.approx([alpha], rel=1e-6)
    np.testing.assert_allclose(model.get_weights()[0][:, 0], weights, atol=1e-6)


class Machine:
    """Feeds the rule evaluations that it makes up."""

    def __init__(self):
        self.constants, self.state = tfprobopt.ProbLineSearchRMSprop().method.constants, rule.init()

    def feed(self, loss, noise=1e-4, descent=1.0, gradient=1.0, direction=1.0):
        no, scales = tf.constant(False), self.state.step_size.scales
        _, clip = bound.screen(self.constants, scales, scalar(gradient), no)
        values = loss, noise, 32, -0.1, 0, descent, 1e-4, clip, 0, gradient, direction, 0.5
        evaluation = Evaluation(*map(scalar, values))._replace(size=tf.constant(32), misled=no)
        self.state, decision, _ = rule.decide(self.constants, self.state, evaluation, ~no)
        return decision

    def settle(self):
        for index in range(300):
            self.feed(1 + 1 / (index + 1) + 0.01 * (-1) ** index)

    @property
    def target(self):
        return self.state.step.target

    @property
    def step_size(self):
        return self.state.step_size.unbounded


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_batch_is_retried_and_a_bad_point_is_left(bad):
    machine = Machine()
    for loss in (1.0, 0.9, 0.8, 0.7):  # until α is well above its floor
        machine.feed(loss)
    trial, size = (machine.target.offset_factor, machine.target.length), float(machine.step_size)
    for _ in range(2):
        assert not machine.feed(bad).finite
        assert (machine.target.offset_factor, machine.target.length) == trial
    assert not machine.feed(bad).finite
    assert list(map(float, machine.target[:2])) == pytest.approx([0.1, 0])
    assert machine.feed(1.0).finite
    assert float(machine.step_size) == pytest.approx(size / 10)


def test_a_run_of_bad_batches_does_not_shrink_the_step():
    machine = Machine()
    machine.feed(1.0)
    before = float(machine.step_size)
    for _ in range(20):
        machine.feed(np.nan)
    assert machine.target.offset_factor == 0  # the reported weights are the last resort
    machine.feed(1.0)
    assert float(machine.step_size) == pytest.approx(before, rel=0.01)


def test_a_zero_gradient_waits_for_the_next_batch():
    machine = Machine()
    machine.feed(1.0, descent=0.0, gradient=0.0, direction=0.0)
    state = machine.state
    assert (state.step.moving, state.step_size.steps, machine.target.length) == (False, 0, 0)


@pytest.mark.parametrize("at_safe, retreats", [(1.0, True), (50.0, False)])
def test_the_safe_weights_tell_a_runaway_from_new_data(at_safe, retreats):
    machine = Machine()
    machine.settle()
    for _ in range(8):
        assert machine.target.place != AT_SAFE
        assert machine.feed(50.0).move.fraction == 0
    decisions = []
    while machine.target.place == AT_SAFE:
        decisions.append(machine.feed(at_safe))
    expected = [False, False, True] if retreats else [False]
    assert [bool(decision.move.retreat) for decision in decisions] == expected
    assert (machine.target.place, machine.state.step_size.age) == (AT_TRIAL, 0)
    assert machine.state.guard.runaways == retreats


@given(st.integers(0, 10**6), st.floats(0, 12))
def test_any_finite_batch_trains_within_the_bound(seed, decades):
    machine, random = Machine(), np.random.default_rng(seed)
    for _ in range(8):
        loss, noise, descent, gradient, direction = 10 ** random.uniform(-decades, decades, 5)
        assert machine.feed(loss, noise, descent, gradient, direction).finite
        assert np.isfinite(np.array(tf.nest.flatten(machine.state), float)).all()
        step_of_z = float(machine.target.length / machine.state.averaging.share) * direction
        assert 0 < step_of_z <= 0.08 * 5 * 0.5


@pytest.mark.parametrize("name", ["default", "published"])
def test_max_step_size_caps_every_step(name):
    """The gradient is 1 everywhere, so the search would lengthen its steps for ever."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    optimizer = tfprobopt.ProbLineSearchSGD(rule=name, max_step_size=3e-4)
    model.compile(optimizer, lambda y, prediction: y + prediction)
    y = np.array([0.0, 1.0])
    history = model.fit(np.ones((2, 1)), y, epochs=40, shuffle=False, verbose=0).history
    assert max(history["step_size"]) == pytest.approx(3e-4)
    assert 20 * 3e-4 < 1 - float(layer.kernel[0, 0]) <= 40 * 3e-4
    assert type(optimizer).from_config(optimizer.get_config()).get_config()["max_step_size"] == 3e-4


@pytest.mark.parametrize("momentum, calls", [(0.0, 1), (0.99, 1), (0.99, 6)])
def test_moving_statistics_keep_up_with_the_weights(momentum, calls):
    x, inputs = np.random.default_rng(0).normal(size=(300, 8, 1)), keras.Input((1,))
    norm, rates = keras.layers.BatchNormalization(momentum=momentum), []
    model = keras.Model(inputs, keras.layers.Dense(1)(sum(norm(inputs) for _ in range(calls))))
    model.compile(tfprobopt.ProbLineSearchRMSprop(), "mse")
    for batch in x:
        before = float(norm.moving_mean[0])
        model.train_on_batch(batch, np.sin(9 * batch))
        rates.append((float(norm.moving_mean[0]) - before) / (batch.mean() - before))
    # By itself the layer would have a rate of 1, 0.01 or 0.06.
    assert rates[0] == (pytest.approx(0.25, abs=0.01) if momentum else pytest.approx(1))
    assert 3 / 300 < np.median(rates[-20:]) < (0.3 if momentum else 0.8)
