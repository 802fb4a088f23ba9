"""Evaluations that full-batch methods need to reach a fixed loss, from five starts."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from sklearn import datasets

import tfprobopt
from benchmarks import runner
from tfprobopt.ops.tensors import flatten, unflatten

BUDGET = 2000


def rosenbrock(size):
    def build(random):
        def loss(w):
            return tf.reduce_sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

        start = np.resize([-1.2, 1.0], size) + 0.1 * random.normal(size=size)
        return loss, start, 1e-6

    return build


def quadratic(random):
    rotation = np.linalg.qr(random.normal(size=(100, 100)))[0]
    root = rotation * np.sqrt(np.geomspace(1, 1000, 100))

    def loss(w):
        return tf.reduce_sum(tf.square(w[None] @ tf.cast(root, w.dtype))) / 2

    start = random.normal(size=100)
    return loss, start, 1e-8 * float(loss(tf.constant(start)))


def network(random):
    """A 64-20-10 tanh network on scikit-learn's digits."""
    x, y = datasets.load_digits(return_X_y=True)
    shapes = [(64, 20), (20,), (20, 10), (10,)]

    def loss(w):
        first, bias, second, shift = unflatten(w, [tf.zeros(shape, w.dtype) for shape in shapes])
        logits = tf.tanh(tf.cast(x / 16, w.dtype) @ first + bias) @ second + shift
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))

    return loss, flatten([0.1 * random.normal(size=shape) for shape in shapes]).numpy(), 0.01


PROBLEMS = {
    "Rosenbrock, 2": rosenbrock(2),
    "Rosenbrock, 20": rosenbrock(20),
    "Quadratic, 100, condition 1000": quadratic,
    "MLP on digits": network,
}


def with_lbfgs(loss, start, target, budget):
    import tensorflow_probability as tfp

    values, evaluate = [], tf.function(lambda w: tfp.math.value_and_gradient(loss, w))

    def counted(w):
        value, gradient = evaluate(w)
        values.append(float(value))
        if value <= target or len(values) >= budget:
            raise StopIteration
        return value, gradient

    with contextlib.suppress(StopIteration):
        tfp.optimizer.lbfgs_minimize(
            counted, tf.constant(start), num_correction_pairs=5, max_iterations=budget, tolerance=0
        )
    return values


def with_optimizer(make):
    def minimize(loss, start, target, budget):
        holder = keras.layers.Layer()
        weights = holder.add_weight(start.shape, lambda *_, **__: start, start.dtype.name)
        optimizer = make()
        optimizer.build([weights])

        @tf.function
        def step(batch):
            with tfprobopt.training_step(holder, batch, optimizer):
                with tf.GradientTape() as tape:
                    value = loss(tf.convert_to_tensor(weights))
                optimizer.apply([tape.gradient(value, weights)])
            return value

        values = [float(step(tf.zeros(1)))]
        while not values[-1] <= target and len(values) < budget:
            values.append(float(step(tf.zeros(1))))
        return values

    return minimize


# Each returns the losses that it evaluated, up to the target or the budget.
METHODS = {
    "KFHess": with_optimizer(lambda: tfprobopt.KFHess(full_batch=True)),
    "L-BFGS": with_lbfgs,
    "Gradient descent": with_optimizer(lambda: tfprobopt.ProbLineSearchSGD(rule="published")),
}


def measure(problem, method, dtype, seed):
    loss, start, target = PROBLEMS[problem](np.random.default_rng(seed))
    values = METHODS[method](loss, start.astype(dtype), target, BUDGET)
    return {"evaluations": len(values) if values[-1] <= target else BUDGET}


def main():
    parser = runner.parser(__doc__)
    parser.set_defaults(seeds=range(5))
    options = parser.parse_args()
    columns = [("KFHess", "float32"), *((method, "float64") for method in METHODS)]
    jobs = [
        job | {"method": method, "dtype": dtype}
        for method, dtype in columns
        for job in runner.grid(problem=PROBLEMS, seed=options.seeds)
    ]
    results = runner.run("quasi_newton", measure, jobs, options.workers)

    def cell(**match):
        median = int(np.median(runner.column(results, "evaluations", **match)))
        return median if median < BUDGET else f"over {BUDGET}"

    rows = [[p, *(cell(problem=p, method=m, dtype=d) for m, d in columns)] for p in PROBLEMS]
    runner.print_table(["Problem", *(f"{m}, {d}" for m, d in columns)], rows)


if __name__ == "__main__":
    main()
