"""What a callback must know of the running call of `fit`, and Keras does not pass to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from tfprobopt.patches.private import get_array_inputs, get_fit_locals, slice_arrays
from tfprobopt.training.batches import count_bytes


@dataclasses.dataclass(frozen=True)
class FitCall:
    """The data of a `fit`.

    Attributes:
        validation: The arguments for `evaluate`, if `fit` has validation data.
        restarts_data: Whether each epoch starts the data from their beginning.
        step_count: The number of batches in an epoch, if that is known.
        row_count: The number of rows if the data are arrays, and else 0.
    """

    validation: dict[str, Any] | None = None
    restarts_data: bool = True
    step_count: int | None = None
    row_count: int = 0
    arrays: Any = None

    def read_arrays(self, max_rows: int, max_bytes: int) -> Iterator[tuple[int, Any]]:
        """Yields any arrays in their stored order: a row index, and the tensors from there on."""
        if self.row_count:
            read_rows = slice_arrays(self.arrays)
            size = max(min(max_rows, max_bytes // max(count_bytes(read_rows(0, 1)), 1)), 1)
            for start in range(0, self.row_count, size):
                yield start, read_rows(start, min(start + size, self.row_count))


def inspect_fit_call() -> FitCall:
    """Call it from within `fit`. Anywhere else it returns the defaults."""
    if (variables := get_fit_locals()) is None:
        return FitCall()
    validation = None
    if (data := variables["validation_data"]) is not None:
        validation = dict(
            zip(["x", "y", "sample_weight"], keras.utils.unpack_x_y_sample_weight(data))
        )
        validation["batch_size"] = variables["validation_batch_size"] or variables["batch_size"]
        validation["steps"] = variables["validation_steps"]
    arrays, row_count = get_array_inputs(variables["epoch_iterator"])
    restarts_data = variables["steps_per_epoch"] is None
    return FitCall(
        validation, restarts_data, variables["epoch_iterator"].num_batches, row_count, arrays
    )
