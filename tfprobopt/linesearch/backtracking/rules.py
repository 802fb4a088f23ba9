"""The rules that backtrack: what each accepts, and how it sizes its first trial."""

import abc
import dataclasses
import math

import tensorflow as tf

from tfprobopt.linesearch.backtracking.state import State
from tfprobopt.linesearch.backtracking.trials import CAPACITY
from tfprobopt.linesearch.wolfe import Conditions
from tfprobopt.moments import Needs
from tfprobopt.ops.tensors import select


class BacktrackingRule(abc.ABC):
    max_step_size: float = math.inf
    needs = Needs.NOTHING

    @abc.abstractmethod
    def conditions(self) -> Conditions: ...

    @abc.abstractmethod
    def on_start(self, state: State) -> State:
        """Runs when a line begins, and gives the first line its step size."""

    @abc.abstractmethod
    def on_accept(self, state: State) -> State:
        """Sets the next line's step size."""

    def blew_up(self, state: State, loss: tf.Tensor) -> tf.Tensor:
        return tf.constant(False)


@dataclasses.dataclass(frozen=True)
class PublishedRule(BacktrackingRule):
    """App. D of the thesis."""

    needs = Needs.LOSS_NOISE | Needs.GRADIENT_NOISE

    c1: float = 0.05
    c2: float = 0.5
    cW: float = 0.3
    extrapolation: float = 1.3
    initial_step_size: float = 1e-4
    max_step_size: float = math.inf

    def conditions(self) -> Conditions:
        return Conditions(self.c1, self.c2, self.cW)

    def on_start(self, state: State) -> State:
        first, initial = tf.equal(state.starts, 1), tf.constant(self.initial_step_size, tf.float64)
        return state._replace(
            step_size=tf.where(first, initial, state.step_size),
            mean_step_size=tf.where(first, initial, state.mean_step_size),
        )

    def on_accept(self, state: State) -> State:
        mean = 0.95 * state.mean_step_size + 0.05 * state.accepted_step_size
        proposal = self.extrapolation * state.accepted_step_size
        strayed = (proposal < mean / 100) | (proposal > mean * 100)
        return state._replace(step_size=tf.where(strayed, mean, proposal), mean_step_size=mean)


@dataclasses.dataclass(frozen=True)
class NewtonRule(BacktrackingRule):
    """A classic Wolfe search for a noise-free direction that already has the right length."""

    def conditions(self) -> Conditions:
        return Conditions(c1=1e-4, c2=0.9, threshold=0.3)

    def blew_up(self, state: State, loss: tf.Tensor) -> tf.Tensor:
        # A search that runs out of trials settles for a point, which must not be a worse one.
        last = state.trials.settled | (state.trials.observations.count >= CAPACITY - 1)
        return last & (loss > state.start_loss)

    def on_start(self, state: State) -> State:
        return select(state.step_size > 0, state, self.on_accept(state))

    def on_accept(self, state: State) -> State:
        return state._replace(step_size=tf.ones_like(state.step_size))
