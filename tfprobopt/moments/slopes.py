"""The examples' slopes d·g_i along a direction d that is chosen after the backward pass."""

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfprobopt.moments.replicas import Replicas
from tfprobopt.moments.terms import Term
from tfprobopt.ops.tensors import dot


@dataclasses.dataclass(frozen=True, eq=False)
class Slopes:
    """The per-example gradients in factored form. Using them takes no tape and no weight."""

    replicas: Replicas
    terms: list[list[Term] | None]
    term_sums: list[tf.Tensor | None]  # each weight's gradient, if it is the sum of its terms
    signs: tf.Tensor | None
    probes: dict[int, tf.Tensor]  # by index, the fallback's gradients under those signs

    def noise(self, direction: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the variance of d·g (Mahsereci, App. C.3), in float64."""
        exact = self._exact(dict(enumerate(direction)))
        noise = self.replicas.noise(exact)
        if self.probes:
            signed = self.replicas.total(tf.reduce_sum(self.signs * exact))
            probed = dot([direction[index] for index in self.probes], list(self.probes.values()))
            # (signed + probed)² is unbiased; the part of it that is known exactly is replaced.
            noise += probed * (probed + 2 * signed)
        return noise

    def powers(self, direction: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """Returns the mean first to fourth powers of the slopes, up to a common factor.

        `direction` holds the parts for some weights, by index. Those in the fallback add nothing.
        """
        slopes = self._exact(direction)
        sums = tf.stack([tf.reduce_sum(slopes**power) for power in range(1, 5)])
        return self.replicas.total(sums) / tf.cast(self.replicas.size, tf.float64)

    def _exact(self, direction: Mapping[int, tf.Tensor]) -> tf.Tensor:
        slopes = []
        for index, part in direction.items():
            terms = self.terms[index] or []
            # Plain SGD steps along the very gradient that the term sums to.
            cheap = len(terms) == 1 and part is self.term_sums[index]
            own = terms[0].own_slopes() if cheap else None
            slopes += [t.slopes(tf.cast(part, t.dtype)) for t in terms] if own is None else [own]
        slopes = slopes or [tf.zeros([self.replicas.local_size])]
        return tf.cast(tf.add_n([tf.cast(s, slopes[0].dtype) for s in slopes]), tf.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class ConcatenatedSlopes:
    """The slopes of several updates, whose weights are indexed one update after another."""

    parts: Sequence[Slopes]

    def powers(self, direction: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """Like `Slopes.powers`, for the update that has the first weight of `direction`."""
        start = 0
        for part in self.parts:
            indices = range(start, start := start + len(part.terms))
            if own := {i - indices.start: d for i, d in direction.items() if i in indices}:
                return part.powers(own)
        raise IndexError(f"No update has the weights {list(direction)}.")
