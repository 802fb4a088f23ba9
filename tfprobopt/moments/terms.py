"""Per-example gradients of one weight in factored form, and the statistics they give cheaply."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfprobopt.ops import device

Select = Callable[[tf.Tensor], tf.Tensor]

# Per-example gradients are formed for as many examples at a time as fit in this many numbers.
# A CPU gains from staying in its cache, and a GPU from launching few kernels.
_WORKSPACE, _GPU_WORKSPACE = 2**21, 2**26
# Up to here, one product for each pair of positions beats one for each example.
_FEW_POSITIONS = 4


class Term(abc.ABC):
    """What one call of a layer adds to each example's gradient g_i of one weight."""

    @property
    def dtype(self) -> tf.DType:
        """That of the layer, which LoRA's weights do not always share."""
        tensors = [value for value in vars(self).values() if tf.is_tensor(value)]
        return tensors[-1].dtype

    @abc.abstractmethod
    def gradients(self, select: Select) -> tf.Tensor:
        """Returns g_i, stacked, for the examples that `select` keeps of a batch-major tensor."""

    @abc.abstractmethod
    def slopes(self, direction: tf.Tensor) -> tf.Tensor:
        """Returns direction·g_i for each example."""

    def squares(self) -> tf.Tensor | None:
        """Returns Σ g_i² where that needs no g_i, else None."""
        return None

    def own_slopes(self) -> tf.Tensor | None:
        """Returns (Σ_j g_j)·g_i where that is cheaper than `slopes`, else None."""
        return None

    def workspace(self) -> int:
        """How many temporary numbers an example needs, besides its gradient."""
        return 0


@dataclasses.dataclass
class Explicit(Term):
    """The gradients themselves, for small weights such as biases."""

    values: tf.Tensor

    def gradients(self, select: Select) -> tf.Tensor:
        return select(self.values)

    def slopes(self, direction: tf.Tensor) -> tf.Tensor:
        return row_sums(self.values * tf.reshape(direction, self.values.shape[1:]))

    def squares(self) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self.values), 0)


@dataclasses.dataclass
class Outer(Term):
    """The gradient of the matrix in `inputs @ matrix`, given the gradient of that product.

    Args:
        inputs: Tensor of shape (batch, ..., rows).
        output_gradient: Tensor of shape (batch, ..., columns).
    """

    inputs: tf.Tensor
    output_gradient: tf.Tensor

    def factors(self, select: Select = lambda tensor: tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return by_position(select(self.inputs)), by_position(select(self.output_gradient))

    def gradients(self, select: Select) -> tf.Tensor:
        return tf.matmul(*self.factors(select), transpose_a=True)

    def slopes(self, direction: tf.Tensor) -> tf.Tensor:
        inputs, delta = self.inputs, self.output_gradient
        matrix = tf.reshape(direction, [inputs.shape[-1], delta.shape[-1]])
        if inputs.shape[-1] < delta.shape[-1]:
            return row_sums(inputs * times(delta, matrix, transpose=True))
        return row_sums(delta * times(inputs, matrix))

    def own_slopes(self) -> tf.Tensor | None:
        inputs, delta = self.inputs, self.output_gradient
        count, rows, columns = inputs.shape[0], inputs.shape[-1], delta.shape[-1]
        if inputs.shape.rank > 2 or count is None or count * (rows + columns) >= rows * columns:
            return None
        left, right = (tf.matmul(factor, factor, transpose_b=True) for factor in (inputs, delta))
        return row_sums(left * right)

    def squares(self) -> tf.Tensor | None:
        if self.inputs.shape.rank == 2:  # Eq. 92
            return tf.matmul(
                tf.square(self.inputs), tf.square(self.output_gradient), transpose_a=True
            )
        inputs, delta = self.factors()
        if inputs.shape[1] is None or inputs.shape[1] > _FEW_POSITIONS:
            return None
        pairs = list(itertools.combinations_with_replacement(range(inputs.shape[1]), 2))
        left = [inputs[:, p] * inputs[:, q] * (1 if p == q else 2) for p, q in pairs]
        right = [delta[:, p] * delta[:, q] for p, q in pairs]
        return tf.matmul(tf.concat(left, 0), tf.concat(right, 0), transpose_a=True)


@dataclasses.dataclass
class Lookup(Term):
    """The gradient of a table of `size` rows, of which each example looked up `ids`."""

    ids: tf.Tensor  # (batch, positions)
    output_gradient: tf.Tensor  # (batch, positions, width)
    size: int

    def gradients(self, select: Select) -> tf.Tensor:
        ids, delta = select(self.ids), select(self.output_gradient)
        count = tf.shape(ids)[0]
        slots = ids + self.size * tf.range(count)[:, None]
        tables = tf.math.unsorted_segment_sum(delta, slots, count * self.size)
        return tf.reshape(tables, [count, self.size, delta.shape[-1]])

    def slopes(self, direction: tf.Tensor) -> tf.Tensor:
        return row_sums(tf.gather(direction, self.ids) * self.output_gradient)

    def squares(self) -> tf.Tensor:
        # An id that repeats within an example is summed into its first position before squaring.
        count, length = tf.unstack(tf.shape(self.ids))
        order = tf.argsort(self.ids, stable=True)
        ranks = tf.searchsorted(tf.gather(self.ids, order, batch_dims=1), self.ids)
        slots = tf.gather(order, ranks, batch_dims=1) + length * tf.range(count)[:, None]
        merged = tf.math.unsorted_segment_sum(self.output_gradient, slots, count * length)
        ids = tf.reshape(self.ids, [-1])
        return tf.math.unsorted_segment_sum(tf.square(merged), ids, self.size)


def sum_of_squares(terms: Sequence[Term], weight: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns Σ_i g_i², where g_i is the sum of example i's `terms`, in bounded memory."""
    terms = _merge(terms)
    squares = terms[0].squares() if len(terms) == 1 else None
    if squares is None:
        squares = _chunked_squares(terms, math.prod(weight.shape), weight.dtype, count)
    return tf.cast(tf.reshape(squares, weight.shape), weight.dtype)


def _merge(terms: Sequence[Term]) -> Sequence[Term]:
    """Several calls of a layer are one call on more positions."""
    if len(terms) == 1:
        return terms
    if len(outers := [t for t in terms if isinstance(t, Outer)]) == len(terms):
        inputs, deltas = zip(*(term.factors() for term in outers))
        return [Outer(tf.concat(inputs, 1), tf.concat(deltas, 1))]
    if len(lookups := [t for t in terms if isinstance(t, Lookup)]) == len(terms):
        ids, deltas = zip(*((term.ids, term.output_gradient) for term in lookups))
        return [Lookup(tf.concat(ids, 1), tf.concat(deltas, 1), lookups[0].size)]
    if len(explicit := [t.values for t in terms if isinstance(t, Explicit)]) == len(terms):
        return [Explicit(tf.add_n([tf.reshape(v, tf.shape(explicit[0])) for v in explicit]))]
    return terms


def _chunked_squares(
    terms: Sequence[Term], size: int, dtype: tf.DType, count: tf.Tensor
) -> tf.Tensor:
    workspace = _GPU_WORKSPACE if device.has_gpu() else _WORKSPACE
    chunk = max(1, workspace // (size + max(term.workspace() for term in terms)))

    def squares(select: Select) -> tf.Tensor:
        flat = [tf.reshape(term.gradients(select), [-1, size]) for term in terms]
        return tf.cast(tf.square(tf.add_n(flat)), dtype)

    known = tf.get_static_value(count)
    if known is not None:
        if known <= chunk:
            return tf.reduce_sum(squares(lambda tensor: tensor), 0)
        chunk = math.ceil(known / math.ceil(known / chunk))
    chunk = tf.minimum(chunk, count) if known is None else chunk

    def add_chunk(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # XLA needs chunks of one size, so the last one overlaps and its repeats are masked.
        first = tf.minimum(start, count - chunk)
        fresh = tf.cast(first + tf.range(chunk) >= start, dtype)

        def select(tensor: tf.Tensor) -> tf.Tensor:
            rest = tensor.shape.rank - 1
            rows = tf.slice(tensor, [first] + [0] * rest, [chunk] + [-1] * rest)
            return tf.ensure_shape(rows, [None, *tensor.shape[1:]])

        return start + chunk, total + tf.matmul(fresh[None], squares(select))

    start = (tf.constant(0), tf.zeros([1, size], dtype))
    return tf.while_loop(lambda done, _: done < count, add_chunk, start, parallel_iterations=2)[1]


def row_sums(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tensor, list(range(1, tensor.shape.rank)))


def by_position(tensor: tf.Tensor, trailing: int = 1) -> tf.Tensor:
    """Reshapes to (batch, positions, features), where the last `trailing` axes are features."""
    split = tensor.shape.rank - trailing
    positions = tensor.shape[1:split].num_elements()
    shape = tf.shape(tensor)
    if positions is None:
        positions = tf.reduce_prod(shape[1:split])
    return tf.reshape(tensor, [shape[0], positions, tensor.shape[split:].num_elements()])


def times(tensor: tf.Tensor, matrix: tf.Tensor, transpose: bool = False) -> tf.Tensor:
    """Multiplies the last axis of `tensor` by `matrix`, or by its transpose."""
    matrix = tf.cast(matrix, tensor.dtype)
    return tf.tensordot(tensor, matrix, [[tensor.shape.rank - 1], [int(transpose)]])


def summed_to(tensor: tf.Tensor, shape: Sequence[int]) -> Explicit:
    """The gradient of a weight of `shape` that was broadcast to each example of `tensor`."""
    padded = [1] * (tensor.shape.rank - len(shape)) + list(shape)
    axes = [axis for axis in range(1, len(padded)) if padded[axis] == 1]
    return Explicit(tf.reduce_sum(tensor, axes) if axes else tensor)
