"""What a sequence of searches remembers, and what one batch tells it."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.backtracking.trials import Trials, begin
from tfprobopt.ops.tensors import zero, zeros, zeros_like


class Evaluation(NamedTuple):
    """One batch at one point, as float64 scalars. Noises are variances of batch means."""

    loss: tf.Tensor
    loss_noise: tf.Tensor
    slope: tf.Tensor  # along the direction of the current search
    descent: tf.Tensor  # minus the slope along the direction that a search from here would take
    descent_noise: tf.Tensor


class State(NamedTuple):
    length: tf.Tensor  # the next point is the reported weights less length·direction
    searching: tf.Tensor  # False while the next evaluation is the start of a line
    trials: Trials
    step_size: tf.Tensor  # of the first trial
    start_loss: tf.Tensor
    descent: tf.Tensor
    mean_step_size: tf.Tensor
    failures: tf.Tensor  # in a row
    starts: tf.Tensor  # lines begun
    searches: tf.Tensor  # points accepted
    evaluations: tf.Tensor  # that the finished searches took
    open_evaluations: tf.Tensor  # and those of the current one
    accepted_step_size: tf.Tensor


def init() -> State:
    return zeros_like(zeros(State, searching=False, trials=begin(zero(), zero())))
