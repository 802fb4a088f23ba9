"""`EBStopping` and `ElementwiseEB` against the criteria computed from a loop over examples."""

import keras
import layer_cases
import numpy as np
import pytest
from keras import layers
from oracle import per_example

import tfprobopt

random = np.random.default_rng(0)
X = random.normal(size=(40, 12)).astype("float32")
X[:, -1] = 0  # weights without any variance
Y = X[:, :1] + random.normal(size=(40, 1)).astype("float32")


def network(optimizer, *between, loss="mse", **options):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(4, "tanh", **options), *between, layers.Dense(1)]
    model = keras.Sequential([keras.Input((12,)), *stack])
    model.compile(optimizer, loss)
    return model


def criterion(gradients):
    """Eq. 100 from each weight's per-example gradients."""
    votes = []
    for samples in gradients:
        noisy = np.ptp(samples, axis=0) > 0
        ratios = samples.mean(0)[noisy] ** 2 / samples.var(0, ddof=1)[noisy]
        votes.append(1 - len(samples) * ratios.mean())
    return np.mean(votes)


def fit(model, stopping, x=X, y=Y, **options):
    options = {"batch_size": 16, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, callbacks=[stopping], **options).history["eb_criterion"]


@pytest.mark.parametrize(
    "loss", ["mse", keras.losses.MeanSquaredError(reduction="sum")], ids=["mean", "sum"]
)
def test_the_epoch_criterion_pools_uneven_batches(loss):
    model = network(keras.optimizers.SGD(0.0), loss=loss)
    expected = criterion(per_example(model, X, Y)[1])
    assert fit(model, tfprobopt.EBStopping("epoch", start_from_epoch=9), epochs=2) == pytest.approx(
        [expected] * 2, rel=1e-4
    )


def test_a_regularizer_counts_as_signal_and_class_weights_count():
    model = network(keras.optimizers.SGD(0.0), kernel_regularizer=keras.regularizers.L2(0.3))
    labels = (Y > 0).astype("int32")
    expected = criterion(per_example(model, X, labels, 1 + 2.0 * labels[:, 0])[1])
    found = fit(model, tfprobopt.EBStopping("epoch"), y=labels, class_weight={0: 1.0, 1: 3.0})
    assert found == pytest.approx([expected], rel=1e-4)


def test_the_minibatch_criterion_is_a_running_mean_of_the_batches():
    model = network(keras.optimizers.SGD(0.0))
    values = [criterion(per_example(model, X[i : i + 16], Y[i : i + 16])[1]) for i in (0, 16, 32)]
    expected = np.average(values, weights=[0.25, 0.5, 1])
    assert fit(model, tfprobopt.EBStopping("minibatch", smoothing=0.5)) == pytest.approx(
        [expected], rel=1e-4
    )


def test_the_fallback_gives_a_usable_ratio_on_a_full_batch():
    model = network(keras.optimizers.SGD(0.0), layer_cases.DoubledDense(30, "tanh"))
    expected = 1 - criterion(per_example(model, X, Y)[1])
    found = 1 - np.array(
        fit(model, tfprobopt.EBStopping("epoch", start_from_epoch=99), batch_size=40, epochs=20)
    )
    assert np.median(found) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    "optimizer, options",
    [
        (lambda: keras.optimizers.Adam(0.01), {}),
        (tfprobopt.ProbLineSearchSGD, {}),
        (lambda: keras.optimizers.SGD(0.05), {"criterion": "minibatch", "smoothing": 0.0}),
    ],
    ids=["adam", "search", "minibatch"],
)
def test_stops_by_its_rule_says_so_and_starts_afresh(optimizer, options, capsys):
    stopping, histories = tfprobopt.EBStopping(verbose=1, **options or {"criterion": "epoch"}), []
    for _ in range(2):
        batch_size = 40 if options else 20
        histories.append(fit(network(optimizer()), stopping, epochs=500, batch_size=batch_size))
    values = np.array(histories[0])
    if options:
        expected = np.argmax(values > 0) + 1
    else:
        late = int(np.ceil(2.5 * (np.argmax(values > -1) + 1)))
        expected = min([late, *(np.flatnonzero(values > 0.5) + 1)])

    assert histories[0] == histories[1]
    assert 1 < len(values) == expected == stopping.stopped_epoch + 1 < 500
    assert capsys.readouterr().out.count(f"Epoch {expected}: early stopping") == 2


def test_start_from_epoch_delays_the_stop():
    stopping = tfprobopt.EBStopping("epoch", start_from_epoch=25)
    values = fit(network(keras.optimizers.Adam(0.05)), stopping, epochs=500)
    assert max(values[:9]) > -1 and len(values) == 26


def test_progress_survives_a_backup(tmp_path):
    def run(*callbacks):
        stopping, model = (
            tfprobopt.EBStopping("epoch"),
            keras.Sequential([keras.Input((1,)), layers.Dense(1)]),
        )
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.fit(0 * Y, labels, epochs=20, verbose=0, callbacks=[*callbacks, stopping])
        return stopping.stopped_epoch

    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    # The criterion stays near 0.36, so the stop depends on remembering the first epoch.
    labels = Y - Y.mean() + 0.8 * Y.std() / np.sqrt(len(Y))
    assert run() == 2
    with pytest.raises(KeyboardInterrupt):
        run(
            keras.callbacks.BackupAndRestore(tmp_path),
            keras.callbacks.LambdaCallback(on_epoch_begin=crash),
        )
    assert run(keras.callbacks.BackupAndRestore(tmp_path)) == 2


def test_training_is_unchanged_and_the_model_is_left_as_found():
    plain, watched = network("adam"), network("adam")
    plain.fit(X, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    both = [tfprobopt.EBStopping(c, start_from_epoch=9) for c in ("minibatch", "epoch")]
    watched.fit(X, Y, batch_size=16, epochs=2, shuffle=False, verbose=0, callbacks=both)
    for found, expected in zip(watched.get_weights(), plain.get_weights()):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert vars(watched).keys() == vars(plain).keys()
    assert type(watched.train_function) is type(plain.train_function)


@pytest.mark.parametrize("greedy", [False, True])
def test_elementwise_freezing_follows_eq_101_under_momentum_and_decay(greedy):
    inner = keras.optimizers.SGD(0.05, momentum=0.9, weight_decay=0.1)
    model = network(tfprobopt.ElementwiseEB(inner, greedy, smoothing=0.75))
    smoothed, latched, thawed = 0, np.zeros((11, 4), bool), False
    for step in range(1, 11):
        rows = random.permutation(40)[:12]
        samples = per_example(model, X[rows], Y[rows])[1][0][:, :-1]
        smoothed = 0.75 * smoothed + 0.25 * (1 - 12 * samples.mean(0) ** 2 / samples.var(0, ddof=1))
        frozen = latched | (smoothed > 0) & (step >= 4) if greedy else smoothed > 0
        thawed, latched = thawed or (latched & ~frozen).any(), frozen

        before = model.get_weights()[0]
        model.train_on_batch(X[rows], Y[rows])
        np.testing.assert_array_equal((model.get_weights()[0] == before)[:-1], frozen)
    assert frozen.any() and thawed != greedy


def test_elementwise_around_a_line_search_logs_what_stood_still():
    model = network(tfprobopt.ElementwiseEB(tfprobopt.ProbLineSearchRMSprop()))
    model.fit(X, Y, batch_size=20, epochs=3, verbose=0)
    before = np.concatenate([weight.ravel() for weight in model.get_weights()])
    history = model.fit(X[:20], Y[:20], verbose=0).history
    still = before == np.concatenate([weight.ravel() for weight in model.get_weights()])
    # A weight that has only just thawed stands still too, as its line was drawn a step earlier.
    frozen = np.concatenate([np.ravel(c) > 0 for c in model.optimizer.state.read().method.criteria])
    assert still[frozen].all() and not still.all()
    assert 0 < history["frozen_fraction"][0] == pytest.approx(frozen.mean())
    assert history["step_size"][0] > 0


def test_the_minibatch_criterion_refuses_single_examples():
    with pytest.raises(ValueError, match="`batch_size` of at least 2"):
        fit(network("sgd"), tfprobopt.EBStopping("minibatch"), batch_size=1)
