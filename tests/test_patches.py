"""The package leaves Keras as it was: for other programs, in the logs, and in memory."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from subjects import BATCH, MAIN, OURS, Subject, layers, reference

import tfprobopt
from tfprobopt.moments import flow, taps


def test_callbacks_run_without_a_model():
    tfprobopt.KFGrad()
    history = keras.callbacks.History()
    callbacks = keras.callbacks.CallbackList([history, keras.callbacks.ProgbarLogger()])
    callbacks.on_train_begin()
    assert history.epoch == []


def test_the_progress_bar_shows_all_logs_again_after_a_monitored_fit_that_failed(capsys):
    subject, bar = Subject(keras.optimizers.SGD), keras.callbacks.ProgbarLogger()
    model = subject.model(run_eagerly=True)
    fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        subject.fit(model, callbacks=[tfprobopt.GradientMonitor(), bar, fail], verbose=2)
    assert "snr/" not in capsys.readouterr().out

    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update({"snr/own": 1}))
    history = subject.fit(model, callbacks=[own, bar], verbose=2)
    assert "snr/own" in capsys.readouterr().out and history.keys() == {"loss", "snr/own"}
    assert "tfprobopt" not in model.train_function.__module__


def test_a_callback_that_trains_or_recompiles_the_step_does_not_blind_an_observer():
    subject = Subject(lambda: keras.optimizers.SGD(0.0), lambda: [tfprobopt.EBStopping("epoch")])
    model, (x, y) = subject.model(run_eagerly=True), subject.data()
    expected = subject.fit(model)["eb_criterion"]

    def interfere(batch, logs):
        model.make_train_function(force=batch == 1)
        model.train_on_batch(x[:2], y[:2])

    meddler = keras.callbacks.LambdaCallback(on_train_batch_end=interfere)
    assert subject.fit(model, callbacks=[meddler])["eb_criterion"] == expected


class OwnLogs(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss, "root": tf.sqrt(loss), "kalman_gain": 7.0}


def test_a_step_keeps_its_own_logs():
    subject, seen = MAIN["kfgrad"], []
    model = subject.model(lambda: OwnLogs([keras.Input((5,)), *layers()]), loss=None)
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    history = subject.fit(model, epochs=1, callbacks=[note])
    losses = [logs["loss"] for logs in seen]
    assert np.mean(losses) == pytest.approx(reference(subject).history["loss"][0])
    assert history == {"loss": losses[-1:], "root": [seen[-1]["root"]], "kalman_gain": [7]}


def test_no_graph_outlives_a_session(monkeypatch):
    monkeypatch.setattr("tfprobopt.ops.compilation._traces", [{}, {}])  # other tests need theirs
    counts = []
    for width in range(2, 7):  # the first few fill caches
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(width, "tanh")])
        model.compile(tfprobopt.KFGrad(), "mse")
        model.train_on_batch(np.ones((2, 5)), np.ones((2, width)))
        del model
        keras.backend.clear_session()
        gc.collect()
        counts.append(sum(isinstance(thing, tf.Graph) for thing in gc.get_objects()))
    assert counts[-1] == counts[-2]


@pytest.mark.parametrize(
    "name, expected",
    [("adabayes", set()), ("kfhess full", {"walk"}), ("kfgrad", {"walk", "tap", "second tape"})],
)
def test_a_step_sets_up_only_what_is_needed(name, expected, monkeypatch):
    used = set()

    def spy(owner, method, label, when=lambda self: True):
        def call(self, *args):
            used.update([label] * when(self))
            return original(self, *args)

        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, call)

    spy(flow.BatchFlow, "__init__", "walk")
    spy(taps.TappedCall, "tap", "tap")
    spy(tf.GradientTape, "__enter__", "second tape", lambda tape: tape._persistent)
    x, y = OURS[name].data()
    OURS[name].model(run_eagerly=True).train_on_batch(x[:BATCH], y[:BATCH])
    assert used == expected
