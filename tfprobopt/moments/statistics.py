"""The statistics of one batch. Each is computed when it is first asked for."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfprobopt.moments.backward import BackwardPass
from tfprobopt.moments.replicas import Replicas
from tfprobopt.moments.slopes import Slopes
from tfprobopt.moments.terms import Term, sum_of_squares
from tfprobopt.ops.moments import Moments, noises
from tfprobopt.ops.sparse import densify


class BatchStatistics:
    """Statistics of the mean loss over the global batch, free of any loss scale.

    Lists are aligned with `weights`. A *noise* is the variance of a batch mean; times `size` it
    is the variance from example to example.

    Attributes:
        weights: The variables that the statistics are about.
        size: The number of examples.
    """

    def __init__(
        self,
        backward: BackwardPass,
        weights: Sequence[Any],
        replicas: Replicas,
        seed: Any,
        probes: int | None,
    ) -> None:
        self.weights, self.size = list(weights), replicas.size
        self._backward, self._replicas = backward, replicas
        self._seed, self._probes = seed, probes

    @property
    def depends_on_data(self) -> bool:
        return bool(self._backward.split.batch_parts)

    @property
    def is_random(self) -> bool:
        """Whether the loss draws random numbers, as dropout does."""
        return self._backward.flow.is_random

    @property
    def exact(self) -> list[bool]:
        """Whether each weight has an exact rule, or else uses the fallback."""
        return [index not in self._fallback for index in range(len(self.weights))]

    @functools.cached_property
    def loss(self) -> tf.Tensor:
        """The mean loss with its penalties, in float64."""
        local = tf.reduce_sum(tf.cast(self._backward.loss, tf.float64))
        return self._replicas.total(self._replicas.scale(local))

    @functools.cached_property
    def loss_noise(self) -> tf.Tensor:
        return self._replicas.noise(self.loss_shares)

    @property
    def loss_concentration(self) -> tf.Tensor:
        """One over the number of examples that the loss's noise in effect comes from."""
        return self._replicas.concentration(self.loss_shares)

    @functools.cached_property
    def loss_shares(self) -> tf.Tensor:
        """What each of this replica's examples adds to `loss`, in float64."""
        return self._replicas.scale(self._backward.split.shares(self._replicas.local_size))

    @functools.cached_property
    def gradients(self) -> list[tf.Tensor]:
        """The dense gradients of `loss`."""
        return self._combine([self._backward.gradient(w) for w in self.weights], self.weights)

    @functools.cached_property
    def penalty_gradients(self) -> dict[int, tf.Tensor]:
        """By index, the part of `gradients` that regularizers add. It has no variance."""
        found = self._backward.repeat(self._backward.split.penalties, self.weights)
        indices = [index for index, gradient in enumerate(found) if gradient is not None]
        shifts = self._combine([found[i] for i in indices], [self.weights[i] for i in indices])
        return dict(zip(indices, shifts))

    def combine(self, gradients: Sequence[Any]) -> list[tf.Tensor]:
        """Does to this replica's version of the gradients what gave `self.gradients`."""
        if all(g is self._backward.gradient(w) for g, w in zip(gradients, self.weights)):
            return self.gradients
        return self._combine(gradients, self.weights)

    @functools.cached_property
    def moments(self) -> list[Moments]:
        count = self._replicas.local_size
        ruled = {
            index: sum_of_squares(terms, self.weights[index], count)
            for index, terms in enumerate(self.terms)
            if terms
        }
        squares = self._replicas.total(ruled) | self._fallback_squares()
        return [
            Moments(mean, squares[index] if index in squares else tf.zeros_like(mean))
            for index, mean in enumerate(self.data_gradients)
        ]

    @property
    def second_moments(self) -> list[tf.Tensor]:
        """The mean over the examples of the squared gradient of their loss."""
        return [m.squares * tf.cast(self.size, m.squares.dtype) for m in self.moments]

    @property
    def gradient_noise(self) -> list[tf.Tensor]:
        return noises(self.moments, self.size)

    @tf.autograph.experimental.do_not_convert
    def slope_noise(self, direction: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the variance of direction·gradient (App. C.3), in float64.

        With weights in the fallback it is an unbiased estimate, which can be negative.
        """
        return self.slopes.noise(direction)

    @functools.cached_property
    def slopes(self) -> Slopes:
        signs, probes = self._first_probe if self._fallback else (None, [])
        whole = not self._replicas.distributed
        sums = [
            gradient if whole and index not in self.penalty_gradients else None
            for index, gradient in enumerate(self.gradients)
        ]
        return Slopes(self._replicas, self.terms, sums, signs, dict(zip(self._fallback, probes)))

    @functools.cached_property
    def terms(self) -> list[list[Term] | None]:
        """Each example's share of `data_gradients`, in factored form; None without a rule."""
        return self._backward.terms(self.weights, self._replicas.scale)

    @functools.cached_property
    def _fallback(self) -> list[int]:
        return [
            index
            for index, (weight, terms) in enumerate(zip(self.weights, self.terms))
            if terms is None and self.depends_on_data
            if self._backward.gradient(weight) is not None
        ]

    @functools.cached_property
    def data_gradients(self) -> list[tf.Tensor]:
        """`gradients` without the regularizers' part."""
        shifts = self.penalty_gradients
        return [g - shifts[i] if i in shifts else g for i, g in enumerate(self.gradients)]

    def _signs(self, number: int) -> tf.Tensor:
        """Random signs that sum to zero, scaled so that a probe's square estimates the noise."""
        replicas = self._replicas
        seed = tf.stack([tf.cast(self._seed, tf.int32), number])
        ranks = tf.argsort(tf.random.stateless_uniform([self.size], seed))
        signs = tf.sign(tf.cast(2 * ranks - (self.size - 1), tf.float64))
        signs *= tf.sqrt(self.size / tf.maximum(self.size // 2 * 2, 1))
        return tf.slice(signs, [replicas.offset], [replicas.local_size])

    @functools.cached_property
    def _first_probe(self) -> tuple[tf.Tensor, list[tf.Tensor]]:
        signs = self._signs(0)
        return signs, self._reweighted_gradients(signs)

    def _reweighted_gradients(self, factors: tf.Tensor) -> list[tf.Tensor]:
        weights = [self.weights[index] for index in self._fallback]
        parts = self._backward.split.reweighted(factors)
        return self._combine(self._backward.repeat(parts, weights), weights)

    def _fallback_squares(self) -> dict[int, tf.Tensor]:
        if not self._fallback:
            return {}
        if self._probes is None:
            examples = (tf.one_hot(example, self.size) for example in range(int(self.size)))
            return dict(zip(self._fallback, self._add_squares(examples, [0] * len(self._fallback))))
        totals = [tf.square(probe) for probe in self._first_probe[1]]
        totals = self._add_squares(map(self._signs, range(1, self._probes)), totals)
        squares = {}
        for index, total in zip(self._fallback, totals):
            size, mean = tf.cast(self.size, total.dtype), self.data_gradients[index]
            squares[index] = total * ((size - 1) / size / self._probes) + tf.square(mean) / size
        return squares

    def _add_squares(self, factors: Iterable[tf.Tensor], totals: list) -> list[tf.Tensor]:
        for gradients in map(self._reweighted_gradients, factors):
            totals = [total + tf.square(gradient) for total, gradient in zip(totals, gradients)]
        return totals

    def _combine(self, gradients: Sequence[Any], weights: Sequence[Any]) -> list[tf.Tensor]:
        def scaled(gradient: Any) -> Any:
            if isinstance(gradient, tf.IndexedSlices):
                values = self._replicas.scale(gradient.values)
                return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
            return self._replicas.scale(gradient)

        dense = [
            tf.zeros(weight.shape, weight.dtype)
            if gradient is None
            else densify(scaled(gradient), tf.TensorShape(weight.shape))
            for gradient, weight in zip(gradients, weights)
        ]
        return self._replicas.total(dense)
