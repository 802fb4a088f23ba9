"""Writes a release's files: `python -m stored.write`, in `tests`, on the oldest admitted Keras.

Existing files stay as they are.
"""

import contextlib
from pathlib import Path

import keras
import subjects
import tensorflow as tf
from stored import models

import tfprobopt
from tfprobopt.callbacks import backup
from tfprobopt.optimizers.saving import FORMAT_VERSION

ROOT = Path(__file__).parent


def write_model(model, path):
    """Writes a Keras file, and a checkpoint of the same state."""
    if not path.exists():
        model.save(path) if path.suffix == ".keras" else model.save_weights(path)
        prefix = path.with_name(path.name.partition(".")[0])
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(prefix))


def write_optimizer_states(output_directory):
    output_directory.mkdir(exist_ok=True)
    options = {"use_ema": True, "gradient_accumulation_steps": 3}
    extra = {
        "search options": subjects.Subject(lambda: tfprobopt.ProbLineSearchSOAP(**options)),
        "search scaled": subjects.Subject(
            lambda: keras.optimizers.LossScaleOptimizer(tfprobopt.ProbLineSearchSOAP())
        ),
        "elementwise search": subjects.Subject(
            lambda: tfprobopt.ElementwiseEB(tfprobopt.ProbLineSearchSOAP())
        ),
    }
    for name, subject in (subjects.OURS | extra).items():
        model = subject.model()
        subject.fit(model, epochs=1)
        write_model(model, output_directory / f"{name.replace(' ', '_')}.keras")
    model = models.build_einsum_model()
    model.fit(*models.make_token_data(), verbose=0)
    write_model(model, output_directory / "einsum.weights.h5")


def write_backup(output_directory, optimizer, row_count, epoch_count, criterion=None):
    """Interrupts a fit after `epoch_count` epochs."""

    def raise_interrupt(epoch, logs):
        if epoch == epoch_count:
            raise KeyboardInterrupt

    callbacks = [
        tfprobopt.EBStopping(criterion),
        keras.callbacks.BackupAndRestore(output_directory),
        keras.callbacks.LambdaCallback(on_epoch_begin=raise_interrupt),
    ]
    if not output_directory.exists():
        model, data = models.build_backup_model(optimizer), models.make_backup_data(row_count)
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(*data, 10, epochs=99, shuffle=False, callbacks=callbacks, verbose=0)


if __name__ == "__main__":
    write_optimizer_states(ROOT / f"format_{FORMAT_VERSION}")
    backups = ROOT / f"backup_{backup._FORMAT_VERSION}"
    write_backup(backups / "folds", keras.optimizers.SGD(0.02), 50, 7)
    write_backup(backups / "search", tfprobopt.ProbLineSearchSOAP(), 1000, 4)
    write_backup(backups / "epoch", keras.optimizers.SGD(0.001), 1000, 2, "epoch")
