"""Which rows are held out, against what is known of how the data were made."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from holdout_helpers import X, Y, build_linear_model, fit_model
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from scipy import ndimage

import tfprobopt
from tfprobopt.stopping.criterion import UnsupportedDataError
from tfprobopt.stopping.holdout import constants, hashing
from tfprobopt.stopping.holdout.folds import assign_folds
from tfprobopt.stopping.holdout.row_split import RowSplit
from tfprobopt.stopping.holdout.rows import concatenate_by_shape, convert_batches, rebatch
from tfprobopt.training.fit_call import FitCall

MODEL = types.SimpleNamespace(distribute_strategy=tf.distribute.get_strategy())


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def list_folds(x, y, transform=lambda *batch: batch, epoch_count=2, is_shuffled=True, **options):
    """Returns each row's fold in each epoch. `transform` is applied anew to every batch of 20."""
    fit, buffer_count = (
        FitCall(restarts_data=options.get("restarts", True)),
        options.get("buffers", 1),
    )
    split, epochs = RowSplit(MODEL, fit, options.get("groups"), {}), []
    for epoch in range(epoch_count):
        order = (
            np.random.default_rng(epoch).permutation(len(y)) if is_shuffled else np.arange(len(y))
        )
        selections = np.split(order, range(20, len(order), 20))
        batches = [
            transform(*tf.nest.map_structure(lambda a, s=s: a[s], (x, y))) for s in selections
        ]
        batches, folds = tf.nest.map_structure(tf.constant, batches), []
        for indices in np.array_split(np.arange(len(batches)), buffer_count):
            split.load([batches[index] for index in indices], epoch)
            folds.append(split._folds)
        epochs.append(np.squeeze(np.concatenate(folds)[np.argsort(order)]))
    return np.array(epochs)


def is_constant_in_groups(folds, group_size):
    return not np.ptp(folds.reshape(-1, group_size), axis=1).any()


def test_unrelated_rows_are_divided_in_their_order(generator):
    first, second = list_folds(
        generator.normal(size=(900, 5)), generator.normal(size=900), is_shuffled=False
    )
    assert first.tolist() == second.tolist() == [2] * 300 + [1] * 300 + [0] * 300


@pytest.mark.parametrize(
    "targets",
    [np.arange(1200) // 600, np.arange(1200) // 120, np.arange(1200) // 12, np.arange(1200) < 24],
    ids=["2 classes", "10 classes", "100 classes", "a rare class"],
)
def test_each_class_of_sorted_data_is_in_the_holdout(targets):
    is_held = assign_folds(np.arange(1200), np.float64(targets)) == 0
    fractions = np.bincount(targets, is_held) / np.bincount(targets)
    assert fractions == pytest.approx(1 / 3, abs=1 / 6)


def test_a_sorted_continuous_target_is_held_out_over_its_range():
    is_held = assign_folds(np.arange(1200), np.linspace(0, 1, 1200)) == 0
    assert is_held.reshape(4, -1).mean(1) == pytest.approx(1 / 3, abs=1 / 6)


@given(st.lists(st.integers(1, 9), min_size=12, max_size=60), st.randoms())
def test_a_group_has_one_fold_and_each_fold_about_a_third(sizes, random):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    random.shuffle(groups)
    folds = assign_folds(groups, np.zeros(len(groups)))
    assert len(set(zip(groups, folds))) == len(sizes)
    assert np.bincount(folds, minlength=3) == pytest.approx(len(groups) / 3, abs=max(sizes) * 8)


@pytest.mark.parametrize(
    "copy_count, noise, buffers", [(4, 0, 4), (40, 0, 4), (4, 0.1, 1), (20, 0.1, 1)]
)
def test_duplicates_have_one_fold(copy_count, noise, buffers, generator):
    x, y = (
        generator.normal(size=(1600 // copy_count, 30)),
        generator.integers(3, size=1600 // copy_count),
    )
    x = np.repeat(x, copy_count, 0) + noise * generator.normal(size=(1600, 30))
    for folds in list_folds(x, np.repeat(y, copy_count), buffers=buffers):
        assert is_constant_in_groups(folds, copy_count)
        assert np.mean(folds == 0) == pytest.approx(1 / 3, abs=0.07)


def test_a_function_of_the_batch_names_the_groups(generator):
    x = {
        "features": generator.normal(size=(600, 9)),
        "name": np.array([f"é{i // 20}" for i in range(600)]),
    }
    first, second = list_folds(x, generator.normal(size=600), groups=lambda batch: batch[0]["name"])
    assert is_constant_in_groups(first, 20) and (first == second).all() and len(set(first)) == 3


@pytest.mark.parametrize("groups", [np.arange(600) % 30, [f"id {i % 30}" for i in range(600)]])
def test_ids_name_the_groups_of_shuffled_arrays(groups):
    stopping = tfprobopt.EBStopping(groups=groups)
    fit_model(build_linear_model(), stopping, data=X[:600], y=Y[:600], shuffle=True, epochs=2)
    assert stopping.result.holdout_indices.tolist() == [i for i in range(600) if i % 30 >= 20]


@pytest.mark.parametrize("inputs", ["an id", "an id and features"])
def test_rows_that_are_sorted_by_an_id_are_held_out_for_every_id(inputs, generator):
    users = np.repeat(np.arange(50), 40)
    x = users if inputs == "an id" else (users, generator.normal(size=(2000, 6)))
    for folds in list_folds(x, users % 2, is_shuffled=False):
        assert np.mean(folds == 0) == pytest.approx(1 / 3, abs=0.04)
        assert (folds == 0).reshape(50, 40).mean(1).max() < 0.7


def test_tight_classes_are_not_near_duplicates(generator):
    y = np.arange(300) % 10
    x = generator.normal(size=(10, 20))[y] + 0.01 * generator.normal(size=(300, 20))
    assert np.bincount(y[list_folds(x, y)[0] == 0]) == pytest.approx([10] * 10, abs=5)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_an_image_has_one_fold_in_all_its_pairs(is_stacked, generator):
    images, pairs = generator.normal(size=(150, 16)), generator.integers(150, size=(1500, 2))
    x = images[pairs] if is_stacked else tuple(images[pairs.T])
    first, second = list_folds(x, generator.integers(2, size=1500))
    assert (first == second).all() and len(set(zip(pairs.ravel(), first.ravel()))) == 150


def test_a_shared_mask_is_no_shared_part(generator):
    masks = np.arange(30) < generator.integers(5, 30, (600, 1))
    assert (
        list_folds((generator.integers(1, 999, (600, 30)) * masks, masks), np.arange(600) % 2).ndim
        == 2
    )


@pytest.mark.parametrize("series", ["numbers", "letters", "several"])
def test_shuffled_windows_are_held_out_in_blocks(series, generator):
    values = {
        "numbers": generator.normal(size=2040),
        "letters": generator.integers(26, size=2040),
        "several": generator.normal(size=(2040, 3)),
    }[series]
    x = np.moveaxis(np.lib.stride_tricks.sliding_window_view(values, 40, 0), -1, 1)[:2000]
    first, second = list_folds(x, values[40:]) == 0
    assert (first == second).all() and first.mean() == pytest.approx(1 / 3, abs=0.05)
    assert first.sum() / np.sum(first[1:] > first[:-1]) > 20  # 1.5 for independent rows


def pad_on_the_left(ids):
    lengths = (ids > 0).sum(1)
    return np.array([np.pad(row[:n], (lengths.max() - n, 0)) for row, n in zip(ids, lengths)])


@pytest.mark.parametrize(
    "kind, min_fraction", [("noise", 1), ("flips", 1), ("turns", 0.7), ("padding", 1)]
)
def test_augmented_rows_keep_their_fold(kind, min_fraction, generator):
    x = ndimage.gaussian_filter(generator.normal(size=(500, 16, 16)), (0, 2, 2))
    if kind == "padding":
        x = generator.integers(1, 999, (500, 60)) * (
            np.arange(60) < generator.integers(5, 60, (500, 1))
        )
    augment = {
        "noise": lambda x: x + 0.02 * generator.normal(size=x.shape),
        "flips": lambda x: np.roll(x[:, ::-1], generator.integers(16), 2),
        "turns": lambda x: ndimage.rotate(
            x, generator.uniform(-10, 10), (1, 2), False, mode="reflect"
        ),
        "padding": pad_on_the_left,
    }[kind]
    first, *later = list_folds(x, np.arange(500) % 5, lambda x, y: (augment(x), y), 3)
    assert all(np.mean(folds == first) >= min_fraction for folds in later)


def test_an_endless_stream_of_new_rows_is_divided_further(generator):
    def draw_rows(x, y):
        return generator.normal(size=x.shape), y

    folds = list_folds(np.zeros((900, 9)), np.arange(900) % 5, draw_rows, restarts=False)
    assert np.mean(folds == 0, 1) == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize("restarts", [True, False])
@pytest.mark.parametrize("concentration", [0.2, 2.0])
def test_mixed_rows_are_noticed(concentration, restarts, generator):
    def apply_mixup(*batch):
        fraction = generator.beta(concentration, concentration, (20, 1))
        return tuple(fraction * part + (1 - fraction) * part[::-1] for part in batch)

    x, y = generator.normal(size=(600, 30)), np.eye(10)[generator.integers(10, size=600)]
    with pytest.raises(UnsupportedDataError, match="mixed"):
        list_folds(x, y, apply_mixup, restarts=restarts)


def test_memory_limits_the_evaluated_rows(generator, monkeypatch):
    monkeypatch.setattr(constants, "MAX_EVALUATED_BYTES", 300 * 88)
    x, split = tf.constant(generator.normal(size=(3000, 11))), RowSplit(MODEL, FitCall(), None, {})
    for buffer in tf.split(x, 3):
        split.load(tf.split(buffer, 50), 0)
        split.collect(0)
    assert sum(map(len, split.get_evaluation_batches(0))) == 300


def test_pairs_in_adjacent_rows_are_held_out_by_the_batch(generator):
    x = generator.normal(size=(600, 2, 30)).astype("float32")
    x = np.take_along_axis(x, np.argsort(-x[..., :1], 1), 1).reshape(-1, 30)

    def compute_pair_loss(_, scores):
        return tf.repeat(tf.nn.softplus(scores[1::2, 0] - scores[0::2, 0]), 2)

    model, stopping = (
        build_linear_model(keras.optimizers.SGD(0.1), compute_pair_loss),
        tfprobopt.EBStopping(),
    )
    history, _ = fit_model(model, stopping, data=(x, Y[:1200]), epochs=2)
    is_held = np.isin(np.arange(1200), stopping.result.holdout_indices)
    assert is_held.sum() == 400 and is_constant_in_groups(1 * is_held, 10)
    assert history["val_loss"][-1] < 0.3  # broken pairs would give 0.69 or more


def build_graph_model():
    features, adjacency = keras.Input((30,)), keras.Input((90,))
    outputs = layers.Dense(1, kernel_initializer="zeros")(ops.matmul(adjacency, features))
    model = keras.Model([features, adjacency], outputs)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


GRAPH = {"data": [X[:90], np.eye(90, dtype="float32")], "y": Y[:90], "batch_size": 90}


def test_the_labelled_nodes_of_one_graph_are_cross_validated():
    stopping, mask = tfprobopt.EBStopping(), np.float32(np.arange(90) < 45)
    history, _ = fit_model(build_graph_model(), stopping, sample_weight=mask, **GRAPH)
    assert stopping.result.holdout_indices.tolist() == list(range(45))
    assert history["val_loss"][-1] > min(history["val_loss"]) > 1.5 * history["loss"][-1]


def build_stateful_model():
    stack = [layers.Reshape((1, 30)), layers.SimpleRNN(1, stateful=True)]
    model = keras.Sequential([keras.Input((30,), batch_size=10), *stack])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    "build_model, options, cause",
    [
        (build_stateful_model, {}, "stateful"),
        (build_graph_model, GRAPH, "fewer than three batches"),
        (build_linear_model, {"data": (X[:2], Y[:2])}, "few distinct"),
    ],
)
def test_without_a_trustworthy_holdout_it_needs_none_or_raises(build_model, options, cause):
    with pytest.raises(ValueError, match=f"cannot judge.*{cause}.*validation_data"):
        fit_model(build_model(), tfprobopt.EBStopping(patience=3), **options)
    stopping = tfprobopt.EBStopping(start_from_epoch=9)
    with pytest.warns(UserWarning, match=f'{cause}.*Using "epoch"'):
        history, _ = fit_model(build_model(), stopping, epochs=3, **options)
    assert stopping.result.criterion == "epoch" and "val_loss" not in history
    assert history["kept_epoch"] == [1, 2, 3]
    assert np.isfinite(history["eb_criterion"][1:]).all()


def test_empty_batches_and_changing_lengths_are_harmless():
    def cut_batch(index, batch):
        size = 20 * tf.cast(index != 5, tf.int64)
        return batch[0][:size, : 30 - index % 2, None], batch[1][:size]

    dataset = (
        tf.data.Dataset.from_tensor_slices((X[:600], Y[:600])).batch(20).enumerate().map(cut_batch)
    )
    model = keras.Sequential(
        [keras.Input((None, 1)), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    )
    model.compile(tfprobopt.ProbLineSearchSGD(), "mse")
    history, _ = fit_model(model, tfprobopt.EBStopping(), data=dataset, epochs=2)
    assert history["val_loss"][-1] == pytest.approx(Y.var(), rel=0.25)


def to_dense(tensor):
    return tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor


def test_rows_of_every_kind_of_tensor_are_selected_and_told_apart():
    matrix = np.float32([[0, 1], [0, 0], [2, 3], [0, 1]])
    inputs = {
        "sparse": tf.sparse.from_dense(matrix),
        "ragged": tf.ragged.constant([[[1, 2]], [], [[3, 4], [5, 6]], [[1, 2]]], ragged_rank=1),
        "words": tf.ragged.constant([["a"], [], ["b", "c"], ["a"]]),
        "text": tf.constant(["é a", "", "b", "é a"]),
        "half": tf.constant(matrix, tf.bfloat16),
        "timestamps": tf.constant(1_700_000_000 + np.int64([0, 1, 2, 0])),
    }
    for name, tensor in inputs.items():
        rows = convert_batches(MODEL, [({name: tensor}, None)])[0][0]
        selected, target = concatenate_by_shape([rows[2:3], rows[:2]])[0].to_tensors()
        expected = tf.gather(to_dense(tensor), [2, 0, 1])
        assert target is None and tf.reduce_all(to_dense(selected[name]) == expected)
        assert (
            selected[name].shape.rank == expected.shape.rank
            and selected[name].dtype == tensor.dtype
        )
        keys = hashing.hash_rows(rows.columns, 4)
        assert (
            keys[0] == keys[3] == hashing.hash_rows(rows[:1].columns, 1)[0] and len(set(keys)) == 3
        )
        assert np.isfinite(hashing.compute_sketches(rows.columns)).all()


def test_hashes_are_those_that_backups_hold():
    def compute_splitmix64(seed):
        z = (seed + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    words = {0: 1, 1: 2, 2**40: 0x40000000}  # by the seed of their factor
    total = sum(word * (compute_splitmix64(seed) | 1) for seed, word in words.items())
    assert hashing.hash_rows([np.int32([[1, 2]]), np.float32([2])], 1) == [
        compute_splitmix64(total)
    ]


@given(st.integers(1, 40), st.integers(1, 12))
def test_rebatching_keeps_the_order_and_one_size(row_count, batch_size):
    rows = convert_batches(MODEL, [tf.range(batch_size)])[0][0]
    rows = type(rows)([np.arange(row_count)], rows.specs, np.arange(row_count), batch_size)
    batches = [batch.columns[0] for batch in rebatch([rows])]
    assert {len(batch) for batch in batches} == {min(batch_size, row_count)}
    values = np.concatenate(batches)
    assert abs(len(values) - row_count) <= batch_size / 2
    assert values[:row_count].tolist() == list(range(min(row_count, len(values))))
