"""What would go wrong on a GPU, shown on any machine by pretending to have one."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src import backend
from oracle import per_example
from subjects import BATCH, Subject, assert_weights

import tfprobopt
from tfprobopt.moments.terms import Outer, sum_of_squares
from tfprobopt.ops import compilation, device
from tfprobopt.ops.moments import Moments

SEARCHES = [
    tfprobopt.ProbLineSearchSGD,
    tfprobopt.ProbLineSearchRMSprop,
    tfprobopt.ProbLineSearchSOAP,
]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    monkeypatch.setattr(compilation, "_traces", [{}, {}])


def traced_step(optimizer, **options):
    """Counts the operations by type, and as "XLA" the calls that must be compiled."""
    subject = Subject(optimizer)
    model = subject.model(**options)
    model.make_train_function()
    batch = tuple(tf.constant(part[:BATCH]) for part in subject.data())
    model.optimizer.build(model.trainable_weights)
    step = tf.function(lambda: model.train_function.train([batch]), autograph=False)
    graph = step.get_concrete_function().graph.as_graph_def()
    nodes = [node for function in graph.library.function for node in function.node_def]
    found = collections.Counter(node.op.removeprefix("Stateless") for node in nodes)
    found["XLA"] = sum(node.attr["_XlaMustCompile"].b for node in nodes)
    return found


@pytest.mark.parametrize("optimizer, branches", list(zip(SEARCHES, [0, 0, 1])))
def test_a_search_step_branches_only_to_refresh_a_basis(optimizer, branches, gpu):
    found = traced_step(optimizer, jit_compile=True)
    assert found["If"] == branches and found["XLA"] == 1
    assert not found.keys() & {"While", "Cholesky", "MatrixTriangularSolve"}


def test_selecting_takes_the_steps_that_branching_does(monkeypatch):
    subject = Subject(tfprobopt.ProbLineSearchSOAP)
    x, y = subject.data()
    x[BATCH] = np.nan
    expected, found = subject.model(), subject.model()
    subject.fit(expected, x, y)
    monkeypatch.setattr(compilation, "is_in_xla", lambda: True)
    subject.fit(found, x, y)
    assert_weights(found, expected.get_weights(), 1e-6)


@pytest.mark.parametrize("reason", ["the user", "determinism", "Apple"])
def test_xla_is_not_forced(reason, gpu, monkeypatch):
    monkeypatch.setattr(compilation, "is_deterministic", lambda: reason == "determinism")
    monkeypatch.setattr(device, "has_apple_gpu", lambda: reason == "Apple")
    # Under the other two reasons, the user leaves the choice to Keras, which turns it off.
    monkeypatch.setattr(device, "has_gpu", lambda: reason == "the user")
    assert traced_step(tfprobopt.ProbLineSearchRMSprop, jit_compile=False)["XLA"] == 0


@pytest.mark.parametrize("jit_compile", ["auto", True, False])
@pytest.mark.filterwarnings("ignore:`jit_compile=True` is not supported")
def test_a_strategy_keeps_the_fused_kernels_unless_the_user_refuses(jit_compile, gpu, strategy):
    subject = Subject(tfprobopt.ProbLineSearchRMSprop)
    with strategy.scope():
        model = subject.model(jit_compile=jit_compile)
    subject.fit(model, epochs=1)
    assert not model.jit_compile
    assert any(is_fused for _, is_fused, *_ in compilation._traces[0]) == bool(jit_compile)


def test_without_xla_a_search_takes_the_same_steps(monkeypatch):
    subject = Subject(tfprobopt.ProbLineSearchSOAP)
    expected, found = subject.model(), subject.model()
    subject.fit(expected)
    monkeypatch.setattr(compilation, "is_deterministic", lambda: True)
    subject.fit(found)
    assert_weights(found, expected.get_weights(), 1e-4)


class OwnLSTM(layers.LSTM):
    def inner_loop(self, sequences, *args, **kwargs):
        return super().inner_loop(2 * sequences, *args, **kwargs)


@pytest.mark.parametrize("kind, exact", [(layers.LSTM, True), (layers.GRU, True), (OwnLSTM, False)])
def test_statistics_never_differentiate_cudnn(kind, exact, gpu, monkeypatch):
    x = np.random.default_rng(0).normal(size=(6, 4, 3)).astype("float32")
    model = keras.Sequential([keras.Input((4, 3)), kind(2)])
    model.compile(tfprobopt.ProbLineSearchSGD(), "mse")
    expected, calls = per_example(model, x, x[:, 0, :2])[1], []

    def cudnn(*args, **kwargs):
        calls.append(None)
        raise NotImplementedError

    for name in "lstm", "gru":
        monkeypatch.setattr(backend.rnn, name, cudnn)
    found = tfprobopt.gradient_statistics(model, x, x[:, 0, :2])
    assert not calls and set(found.exact) == {exact}
    for variance, samples in zip(found.gradient_variances, expected):
        np.testing.assert_allclose(variance, samples.var(0, ddof=1), rtol=1e-3, atol=1e-7)
    model.train_on_batch(x, x[:, 0, :2])  # which takes one backward pass, and may use cuDNN
    assert calls


@pytest.mark.parametrize("rounds", [True, False], ids=["rounding", "truncating"])
def test_equal_gradients_have_no_variance_in_tf32(rounds, monkeypatch):
    def tf32(values):
        return ((np.float32(values).view("u4") + rounds * 2**12) >> 13 << 13).view("f4")

    random = np.random.default_rng(0)
    inputs, deltas = (np.tile(random.normal(size=40), (32, 1)) for _ in range(2))
    products = (tf32(inputs**power).T @ tf32(deltas**power) for power in (1, 2))
    moments = Moments(*map(tf.constant, products))
    assert np.mean(moments.noise(32) > 0) > 0.2
    monkeypatch.setattr(device, "multiplies_in_tf32", lambda: True)
    assert not np.any(moments.noise(32))


def test_a_large_layers_second_moments_take_no_loop(monkeypatch):
    def loops():
        squares = tf.function(lambda a, b: sum_of_squares([Outer(a, b)], weight, tf.constant(16)))
        specs = (tf.TensorSpec((16, 49, size)) for size in weight.shape)
        return sum(
            "While" in op.type
            for op in squares.get_concrete_function(*specs).graph.get_operations()
        )

    weight = tf.TensorSpec((4608, 512))  # ResNet-50's largest
    for has_gpu in False, True:
        monkeypatch.setattr(device, "has_gpu", lambda has_gpu=has_gpu: has_gpu)
        assert loops() == (not has_gpu)
