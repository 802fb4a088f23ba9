"""The bound on the steps, in units of the weights.

Everything that derives from the loss rises with the damage that a long step does, and so cannot
stop a runaway. The weights' scale can. The bound stays near Adam's rate until there is evidence
of something to learn, since bolder steps on noise only fit the noise.
"""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.linesearch.default.evaluation import Evaluation
from tfprobopt.ops.tensors import memory_rate, mix

_AGREEMENT_RATE = 0.1
_ZERO_SCALE = 0.3  # for weights that all start at zero; Keras gives small layers about this
# The peak outlasts the gaps between rare examples, and forgets the large first gradients.
_PEAK_DECAY, _EARLY_PEAK_DECAY = 0.003, 3


class Scales(NamedTuple):
    gradient_rms: tf.Tensor  # a running mean, after clipping
    peak: tf.Tensor  # a decaying maximum of the direction's root mean square
    first_weight_rms: tf.Tensor
    fresh_descent: tf.Tensor  # the running mean of what each next batch finds left of the descent

    def typical(self, constants: Constants) -> tf.Tensor:
        """The root mean square of a usual direction."""
        return tf.ones_like(self.peak) if constants.normalized else self.gradient_rms


def screen(
    constants: Constants, scales: Scales, gradient_rms: tf.Tensor, early_fall: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Says whether the running means hold a spike, and returns the factor that clips this gradient.

    With that factor, one batch at most doubles a settled running square. The first batches have
    nothing to be clipped against, so a spike among them shows only as an `early_fall` of the loss.
    """
    usual, spike = scales.gradient_rms, constants.spike
    misled = early_fall & (gradient_rms > 0) & (spike * gradient_rms < usual)
    clipped = (gradient_rms > spike * usual) & (usual > 0)
    return misled, tf.where(clipped, spike * usual / gradient_rms, 1.0)


def observe(scales: Scales, evaluation: Evaluation, age: tf.Tensor) -> Scales:
    """Adds a batch, which `age` others have preceded since the latest restart."""
    known, clip = scales.gradient_rms > 0, evaluation.clip
    rate = tf.where(known, memory_rate(age), 1.0)
    square = mix(scales.gradient_rms**2, (clip * evaluation.gradient_rms) ** 2, rate)
    decay = tf.maximum(_EARLY_PEAK_DECAY / (age + 5), _PEAK_DECAY)
    first = tf.where(evaluation.weight_rms > 0, evaluation.weight_rms, _ZERO_SCALE)
    return Scales(
        tf.sqrt(square),
        tf.maximum((1 - decay) * scales.peak, clip * evaluation.direction_rms),
        tf.where(scales.first_weight_rms > 0, scales.first_weight_rms, first),
        mix(scales.fresh_descent, -clip * evaluation.slope, _AGREEMENT_RATE),
    )


def limits(
    constants: Constants, scales: Scales, weight_rms: tf.Tensor, ambition: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the bound on η without evidence, and the one with full evidence.

    Both divide by the peak and not by this batch's direction, which would bias the steps against
    the rare examples that have large gradients.
    """
    first = scales.first_weight_rms
    weights = first * tf.maximum(weight_rms / first, 1.0) ** constants.weight_growth
    typical = scales.typical(constants)
    cautious = tf.maximum(constants.cautious * weights, constants.least_cautious)
    cautious /= tf.maximum(typical, scales.peak / constants.cautious_peak)
    return cautious, constants.boldest * ambition * weights / tf.maximum(typical, scales.peak)
