"""RMSprop in the eigenbasis of a Kronecker factor: one-sided SOAP (Vyas et al., 2024).

P holds the factor's leading eigenvectors, and R = I - PP′ projects on the rest. With N for
RMSprop's division by √v, the direction of a matrix G is P·N(P′G) + R·N(RG).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.directions import eigenbasis, sides
from tfprobopt.linesearch.directions.base import Direction, Inputs
from tfprobopt.linesearch.directions.eigenbasis import Basis
from tfprobopt.linesearch.directions.rmsprop import RMSprop, divide
from tfprobopt.linesearch.directions.sides import Side
from tfprobopt.ops.compilation import either
from tfprobopt.ops.passes import each
from tfprobopt.ops.sparse import Rows, as_table, restricted, rows_of
from tfprobopt.ops.tensors import Tensors, memory_rate, mix, zeros_like


class Slots(NamedTuple):
    squares: Tensors  # v of RG, for each weight
    leading_squares: Tensors  # v of P′G, for each that is rotated
    bases: list[Basis]


class Rotation(NamedTuple):
    weight: int  # its index
    side: Side
    rank: int


@dataclasses.dataclass(frozen=True)
class SOAP(Direction):
    normalized = True
    replaces = True
    ambition = 3.0
    spread = 10.0  # whitening evens the noise out, and leaves the network as sensitive as it was

    diagonal: RMSprop = RMSprop()
    rotations: tuple[Rotation, ...] = ()
    factor_rate: float = 0.01  # the least rate of the mean behind L
    interval: int = 32  # steps between refreshes; before the first such, they double

    def for_weights(self, weights: Sequence[Any]) -> Direction:
        planned = (Rotation(index, *found) for index, found in enumerate(sides.plan(weights)))
        return dataclasses.replace(self, rotations=tuple(r for r in planned if r.rank))

    def init(self, weights: Tensors) -> Slots:
        slots = Slots(zeros_like(weights), [], [])
        for index, side, rank in self.rotations:
            dtype = weights[index].dtype
            slots.leading_squares.append(tf.zeros(_shape(side._replace(width=rank)), dtype))
            slots.bases.append(Basis(*tf.zeros([2, side.width, rank], dtype)))
        return slots

    def update(self, slots: Slots, inputs: Inputs) -> tuple[Tensors, Slots]:
        rate = tf.maximum(memory_rate(inputs.count), self.factor_rate)
        rotated = [r.side for r in self.rotations], slots.bases
        split = [
            _split(rate, inputs.clip, *items)
            for items in zip(*rotated, self._rotated(inputs.gradients))
        ]
        rests, leading, bases = ([parts[i] for parts in split] for i in range(3))

        count, squares = len(slots.squares), slots.squares + slots.leading_squares
        coordinates = self._with_rotated(inputs.gradients, rests) + leading
        squares, floors = self.diagonal.remember(squares, inputs._replace(gradients=coordinates))
        steps = each(divide, None, coordinates, squares, floors)
        joined = list(map(_join, *rotated, self._rotated(steps), steps[count:]))
        vectors = self._with_rotated(steps[:count], joined)
        if inputs.replace:
            latest, usable = inputs.replace
            vectors, bases = either(usable, (vectors, bases), (latest, slots.bases))
        return vectors, Slots(squares[:count], squares[count:], bases)

    def refresh(self, slots: Slots, count: tf.Tensor) -> Slots:
        if not self.rotations:
            return slots
        early = tf.constant([2**n for n in range(self.interval.bit_length())], tf.float64)
        due = tf.reduce_any(count == early) | ((count % self.interval == 0) & (count > 0))
        kept = slots.leading_squares, slots.bases
        return Slots(slots.squares, *tf.cond(due, lambda: self._refreshed(slots), lambda: kept))

    def _refreshed(self, slots: Slots) -> tuple[Tensors, list[Basis]]:
        """Weights of one shape are stacked, which keeps the graph of a deep model small."""
        rests = self._rotated(slots.squares)
        groups: dict[tuple, list[int]] = {}
        found: dict[int, tuple] = {}
        for index, rotation in enumerate(self.rotations):
            groups.setdefault((rotation.side, rests[index].dtype), []).append(index)
        for (side, _), group in groups.items():
            members = [(rests[i], slots.leading_squares[i], *slots.bases[i]) for i in group]
            rest, leading, *basis = zip(*members)
            rest = tf.stack([tf.reshape(square, _shape(side)) for square in rest])
            stacks = _refresh(side, Basis(*map(tf.stack, basis)), rest, tf.stack(leading))
            found |= dict(zip(group, zip(*map(tf.unstack, stacks))))
        ordered = [found[index] for index in sorted(found)]
        return [square for square, *_ in ordered], [Basis(*basis) for _, *basis in ordered]

    def _rotated(self, tensors: Tensors) -> Tensors:
        return [tensors[rotation.weight] for rotation in self.rotations]

    def _with_rotated(self, tensors: Tensors, rotated: Tensors) -> Tensors:
        replaced = {rotation.weight: tensor for rotation, tensor in zip(self.rotations, rotated)}
        return [replaced.get(index, tensor) for index, tensor in enumerate(tensors)]


def _axes(side: Side, middle: str) -> str:
    """For `einsum`. Axes of length 1 are left out, so that most products are of plain matrices."""
    return "b" * (side.before > 1) + middle + "a" * (side.after > 1)


def _shape(side: Side) -> list[int]:
    return [side.before] * (side.before > 1) + [side.width] + [side.after] * (side.after > 1)


def _rows(side: Side, tensor: tf.Tensor) -> Rows | None:
    """Those of a sparse table, if the rotation keeps within each."""
    return rows_of(tensor) if side.before > 1 and tensor.shape == side[:2] else None


def _project(side: Side, vectors: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """P′G."""
    return tf.einsum(f"...wr,...{_axes(side, 'w')}->...{_axes(side, 'r')}", vectors, matrix)


def _expand(side: Side, vectors: tf.Tensor, coordinates: tf.Tensor) -> tf.Tensor:
    return tf.einsum(f"wr,{_axes(side, 'r')}->{_axes(side, 'w')}", vectors, coordinates)


def _split(rate: tf.Tensor, clip: Any, side: Side, basis: Basis, gradient: tf.Tensor) -> tuple:
    """Returns RG, P′G, and the basis with G in its mean."""
    rows = _rows(side, gradient)
    matrix = rows.values if rows else tf.reshape(gradient, _shape(side))
    leading = _project(side, basis.vectors, matrix)
    rest = matrix - _expand(side, basis.vectors, leading)
    image = tf.einsum(f"{_axes(side, 'w')},{_axes(side, 'r')}->wr", matrix, leading)
    image = mix(basis.image, tf.cast(clip, image.dtype) ** 2 * image, rate)
    if rows:
        rest, leading = (as_table(Rows(rows.indices, t), side.before) for t in (rest, leading))
    return rest if rows else tf.reshape(rest, gradient.shape), leading, basis._replace(image=image)


def _join(side: Side, basis: Basis, rest: tf.Tensor, leading: tf.Tensor) -> tf.Tensor:
    rows = _rows(side, rest)
    matrix = rows.values if rows else tf.reshape(rest, _shape(side))
    leading = restricted(leading, rows) if rows else leading
    joined = matrix + _expand(side, basis.vectors, leading - _project(side, basis.vectors, matrix))
    if rows:
        return as_table(Rows(rows.indices, joined), side.before)
    return tf.reshape(joined, rest.shape)


def _refresh(side: Side, old: Basis, rest: tf.Tensor, leading: tf.Tensor) -> tuple:
    """On stacks. Carries v over to the new vectors, as if the coordinates were independent."""
    new = eigenbasis.iterate(old, tf.einsum(f"s{_axes(side, 'w')}->sw", rest))
    inside = tf.matmul(old.vectors, new.vectors, transpose_a=True)
    outside = new.vectors - old.vectors @ inside
    return _project(side, inside**2, leading) + _project(side, outside**2, rest), *new
