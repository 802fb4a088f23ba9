"""Test loss of the Kalman-filter optimizers on Fashion-MNIST, beside Keras's own."""

import functools

import keras
import numpy as np
import tensorflow as tf

import tfprobopt
from benchmarks import data, models, runner

_momentum = functools.partial(keras.optimizers.SGD, momentum=0.9)
# Rates are defaults or, for the SGD family, the same effective rate of 0.1. None is tuned.
OPTIMIZERS = {
    "SGD(0.01, momentum=0.9)": lambda: _momentum(0.01),
    "Adam()": keras.optimizers.Adam,
    "AdamW()": keras.optimizers.AdamW,
    "KFGrad(0.1)": lambda: tfprobopt.KFGrad(0.1),
    'KFGrad(0.1, "diagonal")': lambda: tfprobopt.KFGrad(0.1, "diagonal"),
    "KFHess(full_batch=False)": lambda: tfprobopt.KFHess(full_batch=False),
    "AdaBayes()": tfprobopt.AdaBayes,
    "AdaBayesFP()": tfprobopt.AdaBayesFP,
    "ElementwiseEB(Adam())": lambda: tfprobopt.ElementwiseEB("adam"),
    "ElementwiseEB(Adam(), greedy=True)": lambda: tfprobopt.ElementwiseEB("adam", greedy=True),
    "ProbLineSearchSGD()": tfprobopt.ProbLineSearchSGD,
    'ProbLineSearch(direction="kfgrad")': lambda: tfprobopt.ProbLineSearch(direction="kfgrad"),
}


def train(optimizer, seed, batches):
    """Every optimizer gets the same initial weights and the same batches for a seed."""
    (x, y), test = data.fashion_mnist()
    keras.utils.set_random_seed(seed)
    model = models.compile_classifier(models.mlp((28, 28, 1), (100,), 10), OPTIMIZERS[optimizer]())
    order = tf.data.Dataset.range(len(x)).shuffle(len(x), seed).repeat()
    x, y = tf.constant(x), tf.constant(y)
    stream = order.batch(128, drop_remainder=True).map(lambda i: (tf.gather(x, i), tf.gather(y, i)))
    model.fit(stream, steps_per_epoch=batches, shuffle=False, verbose=0)
    return {"loss": model.evaluate(*test, batch_size=500, verbose=0)}


def main():
    parser = runner.parser(__doc__)
    parser.add_argument("--batches", type=int, default=2000)
    options = parser.parse_args()
    jobs = runner.grid(seed=options.seeds, optimizer=OPTIMIZERS, batches=[options.batches])
    results = runner.run("filter_quality", train, jobs, options.workers)
    rows = []
    for name in OPTIMIZERS:
        losses = runner.column(results, "loss", optimizer=name)
        rows.append([f"`{name}`", f"{np.mean(losses):.3f}", f"{min(losses):.3f}–{max(losses):.3f}"])
    runner.print_table(["Optimizer", "Test loss", "Range"], rows)


if __name__ == "__main__":
    main()
