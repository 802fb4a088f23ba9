"""A figure of one line search."""

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from matplotlib import pyplot
from matplotlib.figure import Figure

from tfprobopt.linesearch import surrogate as wiener
from tfprobopt.linesearch.record import SearchRecord
from tfprobopt.linesearch.wolfe import wolfe_probability
from tfprobopt.plot.sampling import sample_batches
from tfprobopt.training.layer_state import preserved
from tfprobopt.training.models import inline_train_step, loss_is_summed
from tfprobopt.training.optimizer import members
from tfprobopt.training.step import Step, build_optimizer

_MOST_BATCHES = 30


def line_search(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
) -> Figure:
    """Runs the optimizer's next search, draws it (Mahsereci, Fig. 43), and undoes it.

    The top panel has the observed losses and slopes, and the belief that they give, with a band of
    two standard deviations. The bottom one has the probability of the Wolfe conditions.

    Args:
        model: A model compiled with one of the line searches, trained or not.
        x: The inputs, or a dataset or generator of batches, as for `fit`.
        y: The targets.
        sample_weight: Weights that multiply the examples' losses.
        batch_size: For arrays, the size of the batches to draw; 32.
    """
    record = _next_search(model, sample_batches(model, x, y, sample_weight, batch_size))
    observations, conditions = record.observations, record.conditions
    step, start = float(record.first_step_size), float(record.start_loss)
    unit = step * float(record.descent)
    visited, values, slopes = (part[: observations.count].numpy() for part in observations[:3])

    grid = tf.constant(np.linspace(0, 1.5 * visited.max(), 200))
    surrogate = wiener.condition(observations)
    mean, covariance = wiener.predict(surrogate, grid[:, None])
    belief = start + unit * mean[:, 0].numpy()
    band = 2 * unit * np.sqrt(np.maximum(covariance[:, 0, 0], 0))
    probability = wolfe_probability(surrogate, grid[1:], conditions)
    steps = step * grid.numpy()

    figure, (top, bottom) = pyplot.subplots(
        2, sharex=True, figsize=(7, 5.5), height_ratios=[2, 1], layout="constrained"
    )
    top.plot(steps, belief, label="belief")
    top.fill_between(steps, belief - band, belief + band, alpha=0.2, label="± 2 deviations")
    noise = 2 * unit * float(observations.value_noise) ** 0.5
    top.errorbar(step * visited, start + unit * values, noise, fmt="ko", label="observed")
    ends = 0.04 * visited.max() * np.array([-1, 1])
    for number, (position, value, slope) in enumerate(zip(visited, values, slopes), 1):
        top.plot(step * (position + ends), start + unit * (value + slope * ends), "k")
        where = (step * position, start + unit * value)
        top.annotate(str(number), where, xytext=(6, 6), textcoords="offset points")
    if conditions.c2 is not None:
        bottom.plot(steps[1:], probability.both, label="both conditions")
    bottom.plot(steps[1:], probability.decrease, label="sufficient decrease")
    if conditions.threshold is not None:
        bottom.axhline(conditions.threshold, color="0.6", linewidth=1, label="threshold")
    top.axvline(float(record.accepted_step_size), color="C2", linestyle="--", label="accepted")
    bottom.axvline(float(record.accepted_step_size), color="C2", linestyle="--")
    top.set_ylabel("Loss")
    bottom.set(xlabel="Step size", ylabel="Wolfe probability", ylim=(-0.05, 1.05))
    top.legend()
    bottom.legend()
    return figure


def _next_search(model: Any, batches: Any) -> SearchRecord:
    optimizer = model.optimizer
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError("Load the saved model outside the strategy's scope to draw a search.")
    build_optimizer(optimizer, model)
    whole, first = False, int(optimizer.iterations)
    accumulated = max(member.gradient_accumulation_steps or 1 for member in members(optimizer))
    with preserved(model, also=optimizer.variables):
        for batch in itertools.islice(batches, _MOST_BATCHES * accumulated):
            with Step(model, batch, optimizer, loss_is_summed(model)) as step:
                inline_train_step(model)(batch)
            if step.report is None or step.report.trial is None:
                raise ValueError(
                    f"The model's optimizer, {type(optimizer).__name__}, has no line search. "
                    "Compile it with `ProbLineSearchSOAP()` or another of the line searches."
                )
            # The search under way began on other data, and perhaps at other weights.
            search, before, evaluation = step.report.trial
            if whole and step.report.kept and (record := search.record(before, evaluation)):
                return record
            whole = whole or bool(step.report.kept & (optimizer.iterations > first))
    raise ValueError(
        "No search ended on these batches. They need two examples or more, and a finite loss "
        "with a gradient that is not zero."
    )
