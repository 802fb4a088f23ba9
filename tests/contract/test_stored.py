"""Files that releases have written open whole, and training goes on from them."""

import io
import re
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from stored import models
from subjects import OURS, loss, network

import tfprobopt

pytestmark = [pytest.mark.filterwarnings("error:Skipping")]
STORED = Path(__file__).parents[1] / "stored" / "format_1"


def by_position(path, group="optimizer"):
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
        stored = file[f"{group}/vars"]
        return [stored[str(index)][()] for index in range(len(stored))]


def assert_arrived(stored, optimizer):
    """Each stored value has a variable or a field of its own. Others check a search's vector."""
    loaded = [variable.numpy() for variable in optimizer.named_variables().values()]
    # Vectors of two are formats and counts of bad batches, and the one of three is a tally.
    values = [v for v in stored if np.any(v) and np.shape(v) not in [(2,), (47,)]]
    for value in [x for v in values for x in (v if np.shape(v) == (3,) else [v])]:
        del loaded[[np.array_equal(value, other) for other in loaded].index(True)]
    assert len(values) > 4


@pytest.mark.oldest_keras
@pytest.mark.parametrize("path", sorted(STORED.glob("*.keras")), ids=lambda path: path.stem)
def test_stored_models_open_whole(path):
    model = keras.models.load_model(path)
    for layer, name in zip(model.layers, ["dense", "dense_1"]):
        np.testing.assert_equal(layer.get_weights(), by_position(path, f"layers/{name}"))
    stored, optimizer = by_position(path), model.optimizer
    if hasattr(optimizer, "inner_optimizer"):
        assert optimizer.dynamic_scale.numpy() == stored[3] != optimizer.initial_scale
        stored, optimizer = stored[4:], optimizer.inner_optimizer
    assert_arrived(stored, optimizer)
    for vector in [value for value in stored if np.shape(value) == (47,)]:
        assert float(optimizer.learning_rate) == pytest.approx(vector[-1])


@pytest.mark.parametrize("name", [name for name in OURS if name != "search soap"])
def test_training_goes_on_from_a_stored_model(name):
    subject = OURS[name].bare()
    model, (x, y) = subject.traced_model(), subject.data(4 if subject.full_batch else 100)
    model.load_weights(STORED / f"{name.replace(' ', '_')}.keras")
    before, steps = loss(model, x, y), model.optimizer.iterations.numpy()
    subject.fit(model, x, y, epochs=25 if subject.full_batch else 1)
    assert model.optimizer.iterations.numpy() == steps + 100 > 100
    # The targets' noise alone gives a loss of 0.09.
    assert loss(model, x, y) - 0.09 < max(0.3 * (before - 0.09), 0.03)


@pytest.mark.parametrize("name", ["search_rmsprop", "search_published", "kfhess_full"])
def test_a_stored_search_evaluates_the_point_that_its_release_would_have(name):
    model = keras.models.load_model(STORED / f"{name}.keras")
    vector, *arrays = by_position(STORED / f"{name}.keras")[4:]
    weights = model.get_weights()
    points = model.optimizer.propose(list(map(tf.constant, weights)))
    assert vector[1] > 0
    for point, weight, offset, direction in zip(points, weights, arrays, arrays[4:]):
        expected = weight + vector[0] * offset - vector[1] * direction
        np.testing.assert_allclose(point, expected, atol=1e-6)


@pytest.mark.oldest_keras
@pytest.mark.parametrize("built", [True, False], ids=["built", "built later"])
@pytest.mark.parametrize(
    "name, make",
    [
        ("search_rmsprop", tfprobopt.ProbLineSearchRMSprop),
        (
            "elementwise_search",
            lambda: tfprobopt.ElementwiseEB(tfprobopt.ProbLineSearch(direction="kfgrad")),
        ),
    ],
)
def test_a_stored_checkpoint_holds_what_the_model_file_beside_it_does(name, make, built):
    model = network()
    model.compile(make(), "mse")
    if built:
        model.optimizer.build(model.trainable_weights)
    status = tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(STORED / name))
    model.optimizer.build(model.trainable_weights)
    status.assert_consumed()
    model.optimizer.check_state()

    expected = keras.models.load_model(STORED / f"{name}.keras")
    np.testing.assert_equal(model.get_weights(), expected.get_weights())
    for found, wanted in zip(model.optimizer.variables, expected.optimizer.variables, strict=True):
        np.testing.assert_array_equal(found, wanted)


FORMAT_2 = STORED.with_name("format_2")
FORMAT_2_MODELS = sorted(FORMAT_2.glob("*.keras"))
SOAP_LAYOUTS = {
    "tied_features": models.build_tied_model,
    "tied_tokens": models.build_tied_model,
    "einsum": models.build_einsum_model,
}


def read_saved_arrays(path):
    """Returns every array of a `.keras` or `.weights.h5` file, by its path in the HDF5 file."""
    arrays = {}

    def add_array(name, node):
        if isinstance(node, h5py.Dataset):
            arrays[name] = node[()]

    source = zipfile.Path(path, "model.weights.h5") if path.suffix == ".keras" else path
    with h5py.File(io.BytesIO(source.read_bytes())) as file:
        file.visititems(add_array)
    return arrays


def assert_holds_file(model, path, tmp_path):
    """Saves `model`, and compares every array with the one in the released file."""
    model.save_weights(tmp_path / "saved.weights.h5")
    actual, expected = map(read_saved_arrays, [tmp_path / "saved.weights.h5", path])
    # A wrapper stores its member's variables a second time, by position. Those are never read.
    names = [n for n in expected if "metrics" not in n and not re.match(r"optimizer/vars/\d", n)]
    assert sum("state." in name for name in names) > 4
    for name in names:
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


def restore_checkpoint(model, name, is_built):
    if is_built:
        model.optimizer.build(model.trainable_weights)
    status = tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(FORMAT_2 / name))
    if not is_built:
        model.optimizer.build(model.trainable_weights)
    status.assert_consumed()


@pytest.mark.oldest_keras
@pytest.mark.parametrize("path", FORMAT_2_MODELS, ids=lambda path: path.stem)
def test_format_2_models_open_whole(path, tmp_path):
    assert_holds_file(keras.models.load_model(path), path, tmp_path)


@pytest.mark.parametrize("is_built", [True, False], ids=["built", "built later"])
@pytest.mark.parametrize("path", FORMAT_2_MODELS, ids=lambda path: path.stem)
def test_format_2_checkpoints_open_whole(path, is_built, tmp_path):
    optimizer, model = keras.models.load_model(path).optimizer, network()
    model.compile(type(optimizer).from_config(optimizer.get_config()), "mse")
    restore_checkpoint(model, path.stem, is_built)
    assert_holds_file(model, path, tmp_path)


@pytest.mark.parametrize("source", ["weights file", "checkpoint", "checkpoint before build"])
@pytest.mark.parametrize("name", SOAP_LAYOUTS)
def test_every_released_soap_layout_opens_whole_and_trains_on(name, source, tmp_path):
    model, path = SOAP_LAYOUTS[name](), FORMAT_2 / f"{name}.weights.h5"
    x, y = models.make_token_data()
    if source != "checkpoint before build":
        model.fit(x[:32], y[:32], verbose=0)  # the trace must not outlive the variables
    if source == "weights file":
        model.load_weights(path)
    else:
        restore_checkpoint(model, name, is_built=source == "checkpoint")
    assert_holds_file(model, path, tmp_path)

    loss_before = model.evaluate(x, y, verbose=0)
    model.fit(x, y, epochs=10, verbose=0)
    assert model.evaluate(x, y, verbose=0) < 0.9 * loss_before
    model.save_weights(trained_path := tmp_path / "trained.weights.h5")
    image = "optimizer/vars/state.method.direction.slots.bases.0.image"
    assert np.any(read_saved_arrays(trained_path)[image] != read_saved_arrays(path)[image])
    prefix = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(tmp_path / "trained")
    restore_checkpoint(copy := SOAP_LAYOUTS[name](), prefix, is_built=True)
    assert_holds_file(copy, trained_path, tmp_path)
