"""`EBStopping` under `BackupAndRestore`, with backups of this version and of the released ones."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from holdout_helpers import TEST, TRAIN, build_linear_model, create_interrupt, fit_model
from stored.models import make_backup_data

import tfprobopt

STORED = Path(__file__).parent / "stored"


def run_to_the_end(*callbacks, optimizer=keras.optimizers.Adam, **options):
    model, stopping = build_linear_model(optimizer(0.02)), tfprobopt.EBStopping(patience=4)
    history, _ = fit_model(model, *callbacks, stopping, **options)
    return stopping.result, model.get_weights(), history.get("val_loss")


@pytest.mark.parametrize("save_freq", ["epoch", 12])
@pytest.mark.parametrize(
    "options",
    [{}, {"validation_data": TEST, "validation_batch_size": 990}],
    ids=["holdout", "validation"],
)
def test_a_resumed_run_decides_as_an_uninterrupted_one(save_freq, options, tmp_path):
    expected, expected_weights, expected_losses = run_to_the_end(**options)
    interrupt = create_interrupt(expected.stopped_epoch - 1)
    with pytest.raises(KeyboardInterrupt):
        run_to_the_end(keras.callbacks.BackupAndRestore(tmp_path, save_freq), interrupt, **options)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("eb_stopping*"))
    assert stored and not any(abs(value).tobytes() in stored for value in TRAIN[0].ravel())

    result, weights, losses = run_to_the_end(
        keras.callbacks.BackupAndRestore(tmp_path, save_freq), **options
    )
    np.testing.assert_equal(weights, expected_weights)
    assert result.estimates == expected.estimates
    if save_freq == "epoch":  # else Keras repeats an epoch under the same number
        assert result == expected and losses == expected_losses[-2:]


@pytest.mark.parametrize("epochs", [300, None], ids=["it stopped", "its last epoch"])
def test_an_interrupt_after_the_last_epoch_resumes_to_the_best_weights(epochs, tmp_path):
    first = run_to_the_end()[0]
    epochs = epochs or first.stopped_epoch
    expected, expected_weights, losses = run_to_the_end(epochs=epochs)

    def raise_interrupt(epoch, logs):
        if epoch == len(losses) - 1:
            raise KeyboardInterrupt

    def create_callbacks():
        checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
        return checkpoint, keras.callbacks.BackupAndRestore(tmp_path / "backup")

    interrupt = keras.callbacks.LambdaCallback(on_epoch_end=raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_to_the_end(*create_callbacks(), interrupt, epochs=epochs)
    result, weights, _ = run_to_the_end(*create_callbacks(), epochs=epochs)
    saved_weights = keras.models.load_model(tmp_path / "best.keras").get_weights()
    np.testing.assert_equal([weights, saved_weights], [expected_weights] * 2)
    assert result.best_epoch == expected.best_epoch and not (tmp_path / "backup").exists()


def resume(directory, optimizer, row_count, fit_options=(), **options):
    model, stopping = build_linear_model(optimizer), tfprobopt.EBStopping(**options)
    backup = keras.callbacks.BackupAndRestore(directory)
    history, _ = fit_model(
        model, backup, stopping, data=make_backup_data(row_count), **dict(fit_options)
    )
    return model, stopping, history


def resume_version_2(directory):
    """It has seven epochs. Under "max", no later one is better than its best."""
    return resume(directory, keras.optimizers.SGD(0.002), 40, mode="max", patience=3)


def test_a_backup_of_version_2_resumes_with_its_best_weights_and_its_wait(tmp_path):
    directory = shutil.copytree(STORED / "backup_2", tmp_path / "backup")
    best = np.load(directory / "eb_stopping_leave_one_out_1.npz")["best 0"]
    model, stopping, history = resume_version_2(directory)
    assert (stopping.best_epoch, stopping.stopped_epoch, len(history["loss"])) == (5, 8, 2)
    np.testing.assert_array_equal(model.get_weights()[0], best)


@pytest.mark.parametrize(
    "fit_options", [{}, {"validation_data": TEST}], ids=["holdout", "validation"]
)
def test_a_backup_of_version_3_resumes_with_its_best_weights_and_its_wait(fit_options, tmp_path):
    """Its best epoch is the third of seven."""
    directory = shutil.copytree(STORED / "backup_3" / "folds", tmp_path / "backup")
    best = np.load(directory / "eb_stopping_leave_one_out_1.npz")["best 0"]
    # On the validation data, later epochs do gain a little.
    options = {"patience": 6, "min_delta": 1.0 * bool(fit_options)}
    model, stopping, history = resume(
        directory, keras.optimizers.SGD(0.02), 50, fit_options, **options
    )
    assert (stopping.best_epoch, stopping.stopped_epoch, len(history["loss"])) == (2, 8, 2)
    np.testing.assert_array_equal(model.get_weights()[0], best)


def test_a_search_trains_on_from_a_backup_of_version_3(tmp_path):
    directory = shutil.copytree(STORED / "backup_3" / "search", tmp_path / "backup")
    model, stopping, history = resume(directory, tfprobopt.ProbLineSearchSOAP(), 1000, patience=2)
    assert stopping.best_epoch >= 3 and stopping.stopped_epoch == stopping.best_epoch + 2
    assert model.optimizer.iterations.numpy() == 320 + 100 * len(history["loss"])


def test_the_epoch_criterion_resumes_from_a_backup_of_version_3(tmp_path):
    directory = shutil.copytree(STORED / "backup_3" / "epoch", tmp_path / "backup")
    resumed, fresh = (
        resume(path, keras.optimizers.SGD(0.001), 1000, criterion="epoch")[1]
        for path in (directory, tmp_path / "empty")
    )
    assert resumed.stopped_epoch == fresh.stopped_epoch > 2


def test_a_damaged_backup_file_is_named_and_the_other_is_used(tmp_path):
    directory = shutil.copytree(STORED / "backup_2", tmp_path / "backup")
    older, newer = (directory / f"eb_stopping_leave_one_out_{slot}.npz" for slot in (0, 1))
    content = newer.read_bytes()
    for path in older, newer:
        path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=f"{newer.name}.*damaged. Delete"):
        resume_version_2(directory)
    newer.write_bytes(content)
    with pytest.warns(UserWarning, match=f"{older.name} is damaged"):
        assert resume_version_2(directory)[1].best_epoch == 5
