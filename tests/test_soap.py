"""SOAP's direction against dense NumPy algebra, and which side of each weight it rotates."""

import functools
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from scipy.stats import ortho_group
from stored.models import build_tied_model
from test_surrogate import scalar

import tfprobopt
from tfprobopt.linesearch.directions import eigenbasis, sides
from tfprobopt.linesearch.directions.base import Inputs
from tfprobopt.linesearch.directions.eigenbasis import Basis
from tfprobopt.linesearch.directions.sides import Side
from tfprobopt.linesearch.directions.soap import SOAP, Rotation

PLAIN = Side(1, 7, 5)


@functools.cache
def traced(side, rank):
    direction = SOAP(rotations=(Rotation(0, side, rank),))

    @tf.function(autograph=False)
    def step(slots, gradient, count):
        (vector,), slots = direction.update(slots, Inputs([gradient], None, None, count))
        return vector, direction.refresh(slots, count + 1)

    return direction, step


def run(gradients, side=PLAIN, rank=3, slots=None, count=0):
    """Returns each step's direction, and the last slots."""
    direction, step = traced(side, rank)
    slots, vectors = slots or direction.init([tf.constant(gradients[0])]), []
    for index, gradient in enumerate(gradients, count):
        vector, slots = step(slots, tf.constant(gradient), scalar(index))
        vectors.append(vector)
    return np.array(vectors), slots


def draw(seed, steps, side=PLAIN):
    """Gradients whose factor has known eigenvectors, with eigenvalues a factor of 4 apart."""
    random = np.random.default_rng(seed)
    vectors = ortho_group.rvs(side.width, random_state=random)
    noise = random.normal(size=(steps, *side)) * 0.5 ** np.arange(side.width)[:, None]
    return np.einsum("vw,sbwa->sbva", vectors, noise), vectors


def oracle(gradients, rank):
    """With the whole factor and projector, on matrices whose rows are rotated."""
    rows, columns = gradients[0].shape
    basis, factor = np.zeros((rows, rank)), np.zeros((rows, rows))
    squares = [np.zeros((rank, columns)), np.zeros((rows, columns))]
    for count, gradient in enumerate(gradients):
        frames, rate = [basis.T, np.eye(rows) - basis @ basis.T], 5 / (count + 5)
        factor += rate * (gradient @ gradient.T - factor)
        squares = [v + rate * ((f @ gradient) ** 2 - v) for f, v in zip(frames, squares)]
        least = 1e-5 * np.sqrt(np.vstack(squares)).mean()
        roots = [np.sqrt(v) + 0.03 * np.sqrt(v).mean() + least for v in squares]
        yield sum(f.T @ (f @ gradient / root) for f, root in zip(frames, roots))
        if count + 1 in (1, 2, 4, 8, 16, 32, 64):
            guess = np.random.default_rng(0).normal(size=basis.shape) * squares[1].sum(1)[:, None]
            basis, triangle = np.linalg.qr(factor @ basis if count else guess)
            factor = basis * np.abs(np.diag(triangle)) * (count > 0) @ basis.T
            squares[0] = sum((basis.T @ f.T) ** 2 @ v for f, v in zip(frames, squares))


@pytest.mark.parametrize("side", [PLAIN, Side(6, 4, 1), Side(2, 5, 3)], ids=str)
def test_the_direction_matches_the_oracle(side):
    gradients, _ = draw(0, 70, side)

    def as_matrices(tensors):
        return np.moveaxis(tensors, 2, 1).reshape(len(tensors), side.width, -1)

    expected = list(oracle(as_matrices(gradients), 3))
    np.testing.assert_allclose(as_matrices(run(gradients, side)[0]), expected, atol=1e-8)


def test_the_basis_finds_the_leading_eigenvectors_and_whitens_along_them():
    gradients, vectors = draw(1, 400)
    directions, slots = run(gradients)
    np.testing.assert_allclose(abs(vectors[:, :3].T @ slots.bases[0].vectors), np.eye(3), atol=0.15)
    sizes = np.einsum("vw,sbva->swba", vectors, directions[200:]).std((0, 2, 3))
    np.testing.assert_allclose(sizes[:3], 1, atol=0.15)


@given(st.integers(0, 10**6), st.floats(-30, 30))
def test_it_descends_whatever_the_scale_and_the_order_of_the_outputs(seed, decades):
    gradients, order = draw(seed, 10)[0], np.random.default_rng(seed).permutation(PLAIN.after)
    directions, _ = run(gradients)
    assert np.all((directions * gradients).sum((1, 2, 3)) > 0)
    changed, _ = run(10**decades * gradients[..., order])
    np.testing.assert_allclose(changed, directions[..., order], atol=1e-6)


@given(st.integers(0, 10**6))
def test_with_a_whole_basis_it_turns_with_the_inputs(seed):
    gradients, turn = draw(seed, 40)[0], ortho_group.rvs(7, random_state=seed)
    _, slots = run(gradients[:20], rank=7)
    slots = slots._replace(squares=[0 * slots.squares[0]])
    turned = slots._replace(bases=[Basis(*(turn @ part for part in slots.bases[0]))])
    expected, _ = run(gradients[20:], rank=7, slots=slots, count=20)
    found, _ = run(turn @ gradients[20:], rank=7, slots=turned, count=20)
    np.testing.assert_allclose(found, turn @ expected, atol=1e-6)


@pytest.mark.parametrize("rank", [3, 7])
def test_an_input_without_a_gradient_stays(rank):
    gradients = draw(2, 70)[0].astype("float32")
    gradients[:, :, [0, 4]] = 0
    directions, _ = run(gradients, rank=rank)
    assert not directions[:, :, [0, 4]].any() and directions[:, :, 1].all()


def test_a_basis_fills_once_gradients_arrive():
    gradients, _ = draw(3, 130)
    gradients[:40] = 0
    directions, slots = run(gradients)
    assert not directions[:40].any()
    basis = slots.bases[0].vectors.numpy()
    np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-9)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("spoiled", [np.nan, np.inf])
def test_a_failed_decomposition_keeps_its_old_basis_and_no_other(spoiled, jit_compile):
    old = np.stack([np.eye(4, 2, dtype="float32")] * 2)
    image = np.random.default_rng(0).normal(size=old.shape).astype("float32")
    image[0, 1, 1] = spoiled
    iterate = tf.function(eigenbasis.iterate, jit_compile=jit_compile)
    new = iterate(Basis(old, image), np.ones((2, 4), "float32"))
    np.testing.assert_equal([new.vectors[0].numpy(), new.image[0].numpy()], [old[0], 0 * old[0]])
    np.testing.assert_allclose(abs(new.vectors[1]), abs(np.linalg.qr(image[1])[0]), atol=1e-5)


def built(layer, *shapes):
    layer(*(np.zeros((1, *shape), "float32") for shape in shapes))
    return layer


def with_lora(layer):
    layer.enable_lora(2)
    return layer


LAYERS = {
    "dense": (lambda: built(layers.Dense(3), (5,)), [(1, 5, 3)]),
    "convolution": (lambda: built(layers.Conv2D(4, 3), (5, 5, 2)), [(1, 18, 4)]),
    "convolution 1d": (lambda: built(layers.Conv1D(4, 3), (5, 2)), [(1, 6, 4)]),
    "depthwise": (lambda: built(layers.DepthwiseConv2D(3), (5, 5, 4)), [(1, 9, 4)]),
    "recurrent": (lambda: built(layers.LSTM(3), (2, 5)), [(1, 5, 12), (1, 3, 12)]),
    "embedding": (lambda: built(layers.Embedding(9, 4), (2,)), [(9, 4, 1)]),
    "attention": (
        lambda: built(layers.MultiHeadAttention(2, 7), (2, 5), (2, 5)),
        [(1, 5, 14)] * 3 + [(1, 14, 5)],
    ),
    "own projection": (
        lambda: built(layers.EinsumDense("btd,dnh->btnh", (2, 3, 4)), (2, 5)),
        [(1, 5, 12)],
    ),
    "heads first": (
        lambda: built(layers.EinsumDense("btd,ndh->btnh", (2, 3, 4), name="query"), (2, 5)),
        [(3, 5, 4)],
    ),
    "lora": (
        lambda: with_lora(built(layers.EinsumDense("bnh,nhd->bd", (5,)), (3, 4))),
        [(1, 12, 2), (1, 2, 5)],
    ),
    "too wide": (lambda: built(layers.Dense(3), (9000,)), [(9000, 3, 1)]),
    "too wide a vector": (lambda: built(layers.Dense(1), (9000,)), []),
}


@pytest.mark.oldest_keras
@pytest.mark.parametrize("name", LAYERS)
def test_the_side_that_meets_the_inputs_is_rotated(name):
    make, expected = LAYERS[name]
    layer = make()
    assert [side for side, _ in sides.plan(layer.trainable_weights) if side.width > 1] == expected


def test_tied_weights_get_one_layout():
    plans = {tuple(sides.plan(build_tied_model().trainable_weights)) for _ in range(12)}
    assert [side for plan in plans for side, _ in plan] == [(50, 8, 1)]


def test_building_leaves_the_collector_alone():
    frozen_count = gc.get_freeze_count()  # `conftest` has frozen some objects
    tfprobopt.ProbLineSearchSOAP().build([keras.Variable(np.ones((4, 4)))])
    assert 0 < gc.get_freeze_count() <= frozen_count


@given(st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=3), min_size=1, max_size=4))
def test_the_state_stays_under_three_times_that_of_adam(shapes):
    weights = [tf.Variable(tf.zeros(shape)) for shape in [*shapes, [40, 40]]]
    ours, adam = tfprobopt.ProbLineSearchSOAP(), keras.optimizers.Adam()
    for optimizer in (ours, adam):
        optimizer.build(weights)
    states = ours.named_variables().values(), adam.variables
    sizes = [sum(variable.numpy().nbytes for variable in state) for state in states]
    assert ours.method.direction.rotations and sizes[0] < 3 * sizes[1]


def test_it_fits_correlated_inputs_far_sooner_than_rmsprop():
    x = draw(4, 6400, Side(1, 7, 1))[0].reshape(-1, 7)
    y = x @ np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T
    losses = []
    for optimizer in (tfprobopt.ProbLineSearchSOAP(), tfprobopt.ProbLineSearchRMSprop()):
        model = keras.Sequential([keras.Input((7,)), layers.Dense(32), layers.Dense(7)])
        model.compile(optimizer, "mse")
        model.fit(x, y, verbose=0)
        losses.append(model.evaluate(x, y, verbose=0))
    assert losses[0] < 0.2 * losses[1]
