"""Writes compiled training steps as StableHLO, for `gpu_run` on a host that has only JAX."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfprobopt
from benchmarks.speed import cases, timings

CHECKED_STEPS = 4


def export(path, case, kind):
    """The program maps the batch and all variables' values to their new values."""
    model, _ = timings.contender(case, "SGD" if kind == "moments" else kind)
    model.optimizer.build(model.trainable_weights)
    variables = model.weights + model.optimizer.variables
    if kind == "moments":
        variables += [tf.Variable(tf.zeros(weight.shape)) for weight in model.trainable_weights]

    def train(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    @tf.function(jit_compile=True, autograph=False)
    def step(x, y, *values):
        for variable, value in zip(variables, values):
            variable.assign(value)
        if kind == "Adam":
            train(x, y)
        else:
            with tfprobopt.training_step(model, (x, y), model.optimizer) as recording:
                train(x, y)
        if kind == "moments":
            moments = recording.statistics(model.trainable_weights).second_moments
            for total, moment in zip(variables[-len(moments) :], moments):
                total.assign_add(moment)
        return [tf.convert_to_tensor(variable) for variable in variables]

    batch = next(iter(cases.CASES[case].batches(model)))
    values = start = [tf.convert_to_tensor(variable) for variable in variables]
    program = step.experimental_get_compiler_ir(*batch, *start)(stage="stablehlo")
    for _ in range(CHECKED_STEPS):
        values = step(*batch, *values)
    checked = range(len(model.weights))
    if kind == "moments":
        checked = range(len(values) - len(model.trainable_weights), len(values))
    expected = {f"expected_{index}": values[index] for index in checked}
    np.savez_compressed(path, *batch, *start, program=program, steps=CHECKED_STEPS, **expected)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for case in cases.MLP, cases.CNN, cases.TRANSFORMER, cases.LSTM:
        for kind in "Adam", *timings.SEARCHES, "moments":
            export(folder / f"{case.split()[0].strip(',')}_{kind}.npz", case, kind)
