"""Several replicas take the steps that one device takes on the global batch."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import layer_cases
import numpy as np
import pytest
import tensorflow as tf
from subjects import (
    BATCH,
    MAIN,
    OBSERVED,
    ON_WORKERS,
    assert_reproduces,
    assert_weights,
    layers,
    loss,
    normalized_network,
    over,
    reference,
    some,
)


@over(MAIN | OBSERVED | some("elementwise"))
def test_mirrored_fit_matches_one_device(subject, strategy):
    with strategy.scope():
        model = subject.model()
    assert_reproduces(subject, model, subject.fit(model))
    for variable in model.weights + model.optimizer.variables:
        np.testing.assert_array_equal(*strategy.experimental_local_results(variable.value))


def test_passes_over_large_weights_on_replicas(strategy, monkeypatch):
    subject = MAIN["search soap"]
    reference(subject)
    monkeypatch.setattr("tfprobopt.ops.packing._SMALL", 0)
    with strategy.scope():
        model = subject.model()
    subject.bare().fit(model)
    assert_reproduces(subject, model)


@over(MAIN)  # slopes, and second moments
def test_uneven_and_empty_replicas_are_harmless(subject, strategy):
    subject = subject.bare()

    def fallback_network():
        head = keras.layers.Dense(1, kernel_regularizer="l2")
        return keras.Sequential([keras.Input((5,)), layers()[0], layer_cases.Scale(), head])

    # Batches of 16, 11 and 3 examples; the last leaves the second replica with none.
    rows = tf.data.Dataset.from_tensor_slices(subject.data())
    data = rows.take(27).batch(BATCH).concatenate(rows.take(3).batch(BATCH)).repeat(2)
    single = subject.model(fallback_network)
    subject.fit(single, data, epochs=1)
    with strategy.scope():
        model = subject.model(fallback_network)

    def per_replica(context):
        return data.flat_map(
            lambda x, y: tf.data.Dataset.range(2).map(
                lambda i: (x[8 * i : 8 * i + 8], y[8 * i : 8 * i + 8])
            )
        )

    subject.fit(
        model, strategy.distribute_datasets_from_function(per_replica), epochs=1, steps_per_epoch=6
    )
    assert_weights(model, single.get_weights(), 2e-3)


@over(some("search soap"))
def test_mixed_precision_batch_norm_and_bad_rows_on_replicas(subject, strategy):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = subject.data(steps=30)
    spoiled = x.copy()
    spoiled[5 * BATCH - 1] = np.nan  # on the second replica only
    with strategy.scope():
        model = subject.model(normalized_network, options={"use_ema": True, "ema_momentum": 0.5})
    before = loss(model, x, y)
    subject.bare().fit(model, spoiled, y)
    assert loss(model, x, y) < 0.7 * before


def test_an_epoch_logs_its_metrics_over_all_replicas(strategy):
    subject = MAIN["kfgrad"]
    x, y = subject.data()
    with strategy.scope():
        model = subject.model(metrics=[keras.metrics.TruePositives(thresholds=0.5, name="hits")])
        model.compute_metrics = lambda x, y, prediction, sample_weight: keras.Model.compute_metrics(
            model, x, y > 0, tf.ones_like(prediction)
        )
    history = subject.fit(model, epochs=1)
    assert history["hits"] == [np.sum(y > 0)]
    assert history["kalman_gain"] == pytest.approx(reference(subject).history["kalman_gain"][:1])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_worker_processes_match_one_device(tmp_path):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "worker", tmp_path / f"{index}.npz"],
            cwd=Path(__file__).parents[1],
            env=os.environ
            | {
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                )
            },
        )
        for index in range(2)
    ]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (np.load(tmp_path / f"{index}.npz") for index in range(2))
    for name, subject in ON_WORKERS.items():
        expected = np.concatenate([weight.ravel() for weight in reference(subject).weights])
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], expected, atol=2e-3)
