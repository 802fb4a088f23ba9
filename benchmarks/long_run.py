"""Trains for 100,000 steps, and watches the loss, the step size, the traces and the memory."""

import resource
import sys

import keras
import tensorflow as tf
from sklearn import datasets, preprocessing

import tfprobopt
from benchmarks import models, runner

OPTIMIZERS = {
    "ProbLineSearchSGD": tfprobopt.ProbLineSearchSGD,
    "ProbLineSearchRMSprop": tfprobopt.ProbLineSearchRMSprop,
    "KFGrad": tfprobopt.KFGrad,
    "KFHess": lambda: tfprobopt.KFHess(full_batch=False),
    "AdaBayes": tfprobopt.AdaBayes,
    "AdaBayesFP": tfprobopt.AdaBayesFP,
    "ElementwiseEB": lambda: tfprobopt.ElementwiseEB("adam"),
}


def train(optimizer, steps):
    x, y = datasets.load_diabetes(return_X_y=True)
    x, y = preprocessing.scale(x).astype("float32"), (y / y.std()).astype("float32")
    traces, notes = [], []

    def counting_loss(y_true, y_pred):
        traces.append(None)
        return keras.losses.mean_squared_error(y_true, y_pred)

    def note(epoch, logs):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
        loss = float(tf.reduce_mean((model(x)[:, 0] - y) ** 2))
        notes.append([loss, float(model.optimizer.learning_rate), len(traces), megabytes])

    keras.utils.set_random_seed(0)
    model = models.mlp(x.shape[1:], (16,), 1)
    model.compile(OPTIMIZERS[optimizer](), counting_loss, jit_compile=True, steps_per_execution=50)
    stream = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat().batch(32, True)
    callbacks = [
        tfprobopt.EBStopping("epoch", start_from_epoch=10),
        keras.callbacks.LambdaCallback(on_epoch_end=note),
    ]
    model.fit(
        stream,
        steps_per_epoch=steps // 10,
        epochs=10,
        shuffle=False,
        verbose=0,
        callbacks=callbacks,
    )
    return {"first": notes[0], "last": notes[-1]}


def main():
    options = runner.parser(__doc__).parse_args()
    jobs = runner.grid(optimizer=OPTIMIZERS, steps=[100_000])
    rows = [
        [
            r["optimizer"],
            *(f"{a:.3g} → {b:.3g}" for a, b in zip(r["first"][:3], r["last"])),
            f"{r['last'][3] - r['first'][3]:.0f}",
        ]
        for r in runner.run("long_run", train, jobs, options.workers)
    ]
    runner.print_table(
        ["Optimizer", "Training loss", "Step size", "Traces", "Memory gained, MB"], rows
    )


if __name__ == "__main__":
    main()
