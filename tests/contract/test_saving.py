"""Saving, resuming and serving."""

import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from subjects import (
    BATCH,
    MAIN,
    OBSERVED,
    OURS,
    assert_weights,
    network,
    normalized_network,
    over,
    reference,
    some,
)

import tfprobopt

TESTS = Path(__file__).parents[1]


def finish(subject, model, steps_done):
    """Takes the rest of the reference run's eight steps."""
    x, y = (np.tile(array, (2, 1))[steps_done * BATCH :] for array in subject.data())
    subject.fit(model, x, y, epochs=1)


@over(OURS)
def test_every_way_of_saving_resumes_bit_for_bit(subject, tmp_path):
    expected, subject = reference(subject).weights, subject.bare()
    model, path = subject.traced_model(), str(tmp_path / "checkpoint")
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    def save(batch, logs):
        if batch == 2:
            model.save_weights(tmp_path / "model.weights.h5")
            checkpoint.write(path)

    whole = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=3)
    subject.fit(
        model, epochs=1, callbacks=[whole, keras.callbacks.LambdaCallback(on_train_batch_end=save)]
    )
    for load in [
        lambda: model.load_weights(tmp_path / "model.weights.h5"),
        lambda: checkpoint.read(path).assert_consumed(),
    ]:
        subject.traced_model()  # starts it afresh
        load()
        finish(subject, model, 3)
        assert_weights(model, expected)
    loaded = keras.models.load_model(tmp_path / "model.keras")
    finish(subject, loaded, 3)
    assert_weights(loaded, expected)


@pytest.mark.oldest_keras
@pytest.mark.parametrize("kind", ["checkpoint", "weights"])
@over(some("search soap", "elementwise"))
def test_state_is_restored_into_an_unbuilt_optimizer(subject, kind, tmp_path):
    expected, subject = reference(subject).weights, subject.bare()
    model, resumed, path = subject.traced_model(), subject.model(), str(tmp_path / "a.weights.h5")
    subject.fit(model, epochs=1)
    if kind == "checkpoint":
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(path)
        tf.train.Checkpoint(model=resumed, optimizer=resumed.optimizer).read(path)
    else:
        model.save_weights(path)
        resumed.load_weights(path)
        resumed.save_weights(path)  # it loses nothing while it waits
        resumed.load_weights(path)
    finish(subject, resumed, 4)
    assert_weights(resumed, expected)


def test_a_field_that_a_file_lacks_starts_at_zero_and_the_others_arrive(tmp_path):
    subject, path = MAIN["search soap"].bare(), tmp_path / "model.weights.h5"
    model = subject.traced_model()
    subject.fit(model)
    model.save_weights(path)
    expected = {name: v.numpy() for name, v in model.optimizer.named_variables().items()}
    lacking = [name for name in expected if name.endswith("trend.late") or ".squares." in name]
    assert len(lacking) == 5 and all(expected[name].any() for name in lacking)
    with h5py.File(path, "r+") as file:
        for name in lacking:
            del file[f"optimizer/vars/{name}"]
    subject.fit(model)
    model.load_weights(path)
    for name, variable in model.optimizer.named_variables().items():
        absent = name in lacking or "unsaved" in name
        np.testing.assert_array_equal(variable.numpy(), expected[name] * (not absent))


def test_resuming_in_the_middle_of_a_search(tmp_path):
    subject = OURS["search published"]
    model = subject.traced_model()
    start = model.get_weights()
    x, y = subject.data()
    y = model(x).numpy() + 0.01 * y  # so near the optimum that the first trial overshoots
    subject.fit(model, x[: 2 * BATCH], y[: 2 * BATCH], epochs=1)
    assert_weights(model, start)  # the first trial was rejected, and left no trace
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    assert subject.fit(resumed, x, y) == subject.fit(model, x, y)
    assert_weights(resumed, model.get_weights())


@over(OURS)
def test_a_model_saved_before_training_loads(subject, tmp_path):
    model = subject.model(options={"use_ema": True})
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    assert loaded.optimizer.built


@over(MAIN | some("elementwise"))
def test_state_that_does_not_match_is_refused(subject, tmp_path):
    path = tmp_path / "model.weights.h5"
    model = subject.model()
    model.optimizer.build(model.trainable_weights)
    model.save_weights(path)

    other = next(s for s in OURS.values() if s is not subject)
    with pytest.raises(ValueError, match="another optimizer or rule.*before `compile`"):
        other.model().load_weights(path)
    fewer = subject.model()
    fewer.optimizer.build(fewer.trainable_weights[:2])
    with pytest.raises(ValueError, match="other trainable weights"):
        fewer.load_weights(path)
    with pytest.raises(ValueError, match="or options"):
        averaging = subject.model(options={"use_ema": True})
        averaging.optimizer.build(averaging.trainable_weights)
        averaging.load_weights(path)
    with h5py.File(path, "r+") as file:
        file["optimizer/vars/format"][0] = 99
    with pytest.raises(ValueError, match="format version 99"):
        subject.model().load_weights(path)
    uncompiled = network()
    uncompiled.load_weights(path)
    assert_weights(uncompiled, model.get_weights())


@pytest.mark.parametrize("loop", ["fit", "by hand", "already traced"])
def test_a_checkpoint_of_another_rule_is_refused(loop, tmp_path):
    other = OURS["adabayes fp"].traced_model().optimizer
    path = tf.train.Checkpoint(optimizer=other).write(str(tmp_path / "state"))
    subject = OURS["adabayes"]
    model, (x, y) = subject.model(), subject.data()

    @tf.function
    def step(x, y):
        with tfprobopt.training_step(model, (x, y), model.optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

    if loop == "already traced":
        step(x, y)
    with pytest.raises(ValueError, match="another optimizer or rule"):
        tf.train.Checkpoint(optimizer=model.optimizer).read(path)
        subject.fit(model) if loop == "fit" else step(x, y)


@over(OURS, searches=True)
def test_assigned_weights_are_respected(subject):
    x, y = subject.data()
    x[:, -1] = 0  # so that nothing but the assignment moves these weights
    model, subject = subject.traced_model(), subject.bare()
    subject.fit(model, x, y, epochs=1)
    weights = model.get_weights()
    weights[0][-1] = 7.0
    model.set_weights(weights)
    best = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True, patience=9)
    subject.fit(model, x, y, callbacks=[best])
    np.testing.assert_allclose(model.get_weights()[0][-1], 7.0, rtol=1e-5)
    assert_weights(model, best.best_weights)


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True)


def test_backup_and_restore_after_a_kill(tmp_path):
    killed = run_python(
        """
        import os, signal, sys, keras, subjects

        class Killed(Exception):
            pass

        def interrupt(batch, logs):
            if epochs[-1] == 1 and batch == 1:
                if name in subjects.OBSERVED:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise Killed

        for name, subject in (subjects.MAIN | subjects.OBSERVED).items():
            epochs = []
            callbacks = [
                keras.callbacks.BackupAndRestore(os.path.join(sys.argv[1], name)),
                keras.callbacks.LambdaCallback(
                    on_epoch_begin=lambda epoch, _: epochs.append(epoch),
                    on_train_batch_end=interrupt,
                ),
            ]
            try:
                subject.fit(subject.model(), callbacks=callbacks)
            except Killed:
                pass
        """,
        tmp_path,
    )
    assert killed.returncode == -9, killed.stderr
    for name, subject in (MAIN | OBSERVED).items():
        model = subject.traced_model()
        history = subject.fit(model, callbacks=[keras.callbacks.BackupAndRestore(tmp_path / name)])
        assert_weights(model, reference(subject).weights)
        assert history == {key: values[1:] for key, values in reference(subject).history.items()}
        assert not (tmp_path / name).exists()


def test_exports_serve_without_the_package(tmp_path):
    def own_layers():
        stack = [tfprobopt.layers.Dense(6), tfprobopt.layers.BatchNormalization()]
        return keras.Sequential([keras.Input((5,)), *stack, tfprobopt.layers.Dense(1)])

    x, _ = MAIN["kfgrad"].data()
    np.save(tmp_path / "x.npy", x)
    for index, subject in enumerate(MAIN.values()):
        model = subject.model([own_layers, normalized_network][index])
        subject.fit(model, epochs=1)
        model.export(tmp_path / str(index), verbose=False)
        np.save(tmp_path / f"{index}.npy", model(x))
        assert b"tfprobopt" not in (tmp_path / str(index) / "saved_model.pb").read_bytes()
        stored = tf.train.list_variables(str(tmp_path / str(index) / "variables" / "variables"))
        assert not any("optimizer" in name for name, _ in stored)

    served = run_python(
        """
        import sys
        sys.modules["tfprobopt"] = None
        import numpy as np, tensorflow as tf

        folder = sys.argv[1]
        for index in range(int(sys.argv[2])):
            loaded = tf.saved_model.load(f"{folder}/{index}")
            outputs = loaded.signatures["serving_default"](tf.constant(np.load(f"{folder}/x.npy")))
            expected = np.load(f"{folder}/{index}.npy")
            np.testing.assert_allclose(*outputs.values(), expected, atol=1e-5)
        """,
        tmp_path,
        len(MAIN),
    )
    assert served.returncode == 0, served.stderr
