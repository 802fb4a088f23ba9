"""Packed, in-place and sparse passes give what a plain loop over the weights gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from subjects import OURS, assert_weights, normalized_network

import tfprobopt
from tfprobopt.ops import buffers, packing, sparse
from tfprobopt.ops.lanes import in_lanes
from tfprobopt.ops.passes import Replace, dots, each, sums

SHAPES = [(), (1,), (64,), (3, 64), (5, 2, 7), (0,), (200, 100), *[(3,)] * 70, *[(90, 150)] * 3]
LARGE = (300, 64)


def shifted(shared, tensor, other, factor):
    return tensor if other is None else tensor + shared * factor * other


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_passes_match_a_loop(wrap):
    random = np.random.default_rng(0)
    dtypes = ["float64" if index % 40 == 4 else "float32" for index in range(len(SHAPES))]
    a, b = ([random.normal(size=s).astype(d) for s, d in zip(SHAPES, dtypes)] for _ in range(2))
    factors, gaps = np.arange(len(SHAPES)) / 7, (2, 9)

    @wrap
    def twice(shared):
        first, second = list(map(tf.constant, a)), list(map(tf.constant, b))
        rest = [None if i in gaps else t for i, t in enumerate(second)], tf.constant(factors)
        # A pack from a branch, or from the pass before, must not be taken for another.
        tf.cond(shared > 0, *[lambda: each(shifted, shared, first, *rest)] * 2)
        moved = each(shifted, shared, each(shifted, shared, first, *rest), *rest)
        return moved, *dots((moved, second), (first, first)), sums(tf.abs, moved)

    for index, (result, *found) in enumerate(zip(*twice(tf.constant(0.5, tf.float64)))):
        x, y = a[index], b[index]
        moved = x + (index not in gaps) * factors[index] * y
        np.testing.assert_allclose(result, moved, rtol=1e-4, atol=1e-5)
        expected = [np.sum(moved * y), np.sum(x**2), np.sum(np.abs(moved))]
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def doubled(_, tensor):
    return 2 * tensor


@pytest.mark.parametrize("when", [True, False])
def test_a_pass_overwrites_the_variable_and_spares_what_was_read(when):
    variable = tf.Variable(tf.ones(LARGE))
    snapshot = variable.read_value()

    @tf.function
    def step(condition):
        old = [buffers.offer(variable.read_value(), variable)]
        return old, each(doubled, None, old, replace=Replace(old, condition))

    (old,), (new,) = step(tf.constant(when))
    assert np.all(old == 1) and np.all(snapshot == 1)
    assert np.all(new == 1 + when) and np.all(variable == 1 + when)


@pytest.mark.parametrize("indices", [[], [7], [299, 3, 3, 0, 299], list(range(300))], ids=len)
def test_sparse_passes_match_dense_algebra(indices):
    random = np.random.default_rng(0)
    table, values = random.normal(size=LARGE), random.normal(size=(len(indices), LARGE[1]))
    dense = np.zeros(LARGE)
    np.add.at(dense, indices, values)

    @tf.function
    def step(table, values, indices):
        gradient = [sparse.densify(tf.IndexedSlices(values, indices), table.shape)]
        assert sparse.rows_of(gradient[0])
        mixed = each(lambda _, old, new: old / 2 + new**2, None, [table], gradient)
        return gradient[0], mixed[0], dots(([table], gradient), (gradient, gradient))

    gradient, mixed, products = step(tf.constant(table), values, np.int32(indices))
    np.testing.assert_allclose(gradient, dense)
    np.testing.assert_allclose(mixed, table / 2 + dense**2)
    np.testing.assert_allclose(products, [[np.sum(table * dense)], [np.sum(dense**2)]])


def test_lanes_keep_structure_and_dtypes():
    @in_lanes
    def function(scale, pair, flag):
        return {"sum": scale * pair[0] + pair[1], "flags": [~flag, pair[0] > pair[1]]}

    found = function(3.0, (tf.constant(2.0, tf.float64),) * 2, tf.constant(False))
    assert tf.nest.map_structure(lambda t: t.numpy(), found) == {"sum": 8, "flags": [True, False]}
    assert found["flags"][0].dtype == tf.bool


@pytest.mark.oldest_keras
@pytest.mark.parametrize(
    "name, options",
    [("rmsprop", {}), ("soap", {"steps_per_execution": 2}), ("sgd", {"jit_compile": True})],
)
def test_passes_in_place_equal_packed_ones(name, options, monkeypatch):
    subject, decay = OURS[f"search {name}"], {"weight_decay": 0.1}
    models = [subject.model(normalized_network, decay, **given) for given in ({}, options)]
    x, y = subject.data()
    x[-1] = np.nan
    subject.fit(models[0], x, y)
    monkeypatch.setattr(packing, "_SMALL", 0)
    subject.fit(models[1], x, y)
    assert_weights(models[1], models[0].get_weights(), 1e-4)


def test_a_failed_call_undoes_the_steps_that_it_took_in_place(monkeypatch):
    monkeypatch.setattr(packing, "_SMALL", 0)
    subject = OURS["search rmsprop"]

    def checked(y_true, y_pred):
        return keras.losses.mean_squared_error(tf.debugging.check_numerics(y_true, ""), y_pred)

    model = subject.model(loss=checked, steps_per_execution=4)
    x, y = subject.data()
    subject.fit(model, x, y)
    variables = model.weights + model.optimizer.variables
    before = [variable.numpy() for variable in variables]
    y[-1] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError):
        subject.fit(model, x, y)
    np.testing.assert_equal([variable.numpy() for variable in variables], before)


@pytest.mark.parametrize("direction", ["sgd", "rmsprop", "soap"])
def test_a_table_trains_by_its_rows_as_it_does_whole(direction, monkeypatch):
    random = np.random.default_rng(0)
    x, y = random.integers(LARGE[0], size=(90, 3)), random.normal(size=90)
    y[40] = np.nan

    def trained():
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(*LARGE), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
        model.compile(tfprobopt.ProbLineSearch(direction=direction, weight_decay=0.1), "mse")
        model.fit(x, y, batch_size=18, shuffle=False, verbose=0)
        return model

    tables, as_table = [], sparse.as_table
    monkeypatch.setattr(sparse, "as_table", lambda *given: tables.append(1) or as_table(*given))
    by_rows = trained()
    assert tables
    monkeypatch.setattr(sparse, "is_in_xla", lambda: True)
    assert_weights(by_rows, trained().get_weights(), 1e-4)
