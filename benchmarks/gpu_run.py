"""Runs the programs of `gpu_export` with JAX: checks them against TensorFlow, and times them."""

import re
import sys
import time
from pathlib import Path

import jax
import jax.extend
import numpy as np

from benchmarks import runner

jax.config.update("jax_enable_x64", True)


def load(path):
    """Returns a function that takes steps from the start, and the error after the checked ones."""
    stored = np.load(path)
    arrays = [stored[name] for name in stored if name.startswith("arr_")]
    program, device = str(stored["program"]), jax.devices()[0]
    options = jax.extend.backend.get_compile_options(1, 1)
    executable = jax.extend.backend.get_backend().compile_and_load(program, [device], options)
    # The variables come after the arguments. The step overwrites them before it reads them.
    signature = re.search(r"@main\((.*?)\) ->", program).group(1)
    dtypes = {"f32": "float32", "f64": "float64", "i32": "int32", "i64": "int64"}
    unused = [
        jax.device_put(np.zeros([int(size) for size in shape], dtypes[dtype]))
        for *shape, dtype in (t.split("x") for t in re.findall(r"tensor<(\w+)>", signature))
    ][len(arrays) :]
    # Those that it updates in place are used up, and come back among the results.
    aliases = re.findall(r"parameter_number = (\d+).*?output_index = array<i64: (\d+)>", program)
    x, y, *start = map(jax.device_put, arrays)

    def take(steps):
        values = start
        for _ in range(steps):
            results = executable.execute([x, y, *values, *unused])
            values = results[: len(start)]
            for parameter, output in aliases:
                unused[int(parameter) - len(arrays)] = results[int(output)]
        return jax.block_until_ready(values)

    found = take(int(stored["steps"]))
    indices = [int(name.split("_")[1]) for name in stored if name.startswith("expected_")]
    error = sum(np.sum((found[i] - stored[f"expected_{i}"]).astype("f8") ** 2) for i in indices)
    change = sum(np.sum((start[i] - stored[f"expected_{i}"]).astype("f8") ** 2) for i in indices)
    return take, float(np.sqrt(error / change))


def milliseconds(take, steps=50):
    start = time.perf_counter()
    take(steps)
    return 1000 * (time.perf_counter() - start) / steps


if __name__ == "__main__":
    folder, rows = Path(sys.argv[1]), []
    kinds = ["Adam", *(f"ProbLineSearch{name}" for name in ("RMSprop", "SOAP", "SGD")), "moments"]
    for model in ["MLP", "CNN", "Transformer", "LSTM"]:
        takes, errors = zip(*(load(folder / f"{model}_{kind}.npz") for kind in kinds))
        times = np.median([list(map(milliseconds, takes)) for _ in range(9)], 0)
        rows.append([model, *(f"{ms:.2f}" for ms in times), *(f"{error:.0e}" for error in errors)])
    print(jax.devices()[0].device_kind)
    runner.print_table(
        ["Model", *(f"{k}, ms" for k in kinds), *(f"{k}, error" for k in kinds)], rows
    )
