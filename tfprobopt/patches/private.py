"""What the package must know of layers, optimizers and callbacks, and Keras does not publish."""

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from tensorflow.python.eager import context, execute, record
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfprobopt.patches.shadow import replaced


def sublayers(layers: Any) -> list[keras.Layer]:
    """Returns every layer in a layer, a model or a list of them."""
    return [inner for layer in keras.tree.flatten(layers) for inner in layer._flatten_layers()]


def children(layer: keras.Layer) -> list[keras.Layer]:
    return layer._layers


def own_weights(layer: keras.Layer, trainable: bool = True) -> list[Any]:
    """Those of the layer itself, without its children's."""
    return layer._trainable_variables if trainable else layer._non_trainable_variables


def get_requested_jit_compile(model: keras.Model) -> Any:
    """Returns the argument of `compile`, with `"auto"` resolved."""
    return model._compile_config.config["jit_compile"]


def trained_weights(optimizer: keras.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def own_variables(wrapper: keras.Optimizer) -> list[Any]:
    """Those of an optimizer, without those of the ones that it wraps."""
    return wrapper._variables


def moving_averages(optimizer: keras.Optimizer) -> list[Any]:
    return list(getattr(optimizer, "_model_variables_moving_average", []))


def direction(metric: keras.Metric) -> str | None:
    """Whether it is better "up" or "down", if Keras knows."""
    return getattr(metric, "_direction", None)


def get_step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    return optimizer._iterations


def resolve_monitor_mode(callback: keras.callbacks.Callback, prefix: str) -> None:
    """Lets a callback that monitors `<prefix><name>` infer its mode, as it would for `<name>`."""
    monitor = getattr(callback, "monitor", None)
    if (
        isinstance(monitor, str)
        and monitor.startswith(prefix)
        and getattr(callback, "monitor_op", 0) is None
    ):
        with replaced(callback, "monitor", monitor.removeprefix(prefix)):
            callback._set_monitor_op()


def get_fit_locals() -> Mapping[str, Any] | None:
    """Returns the local variables of the innermost running `Model.fit`.

    A patch could not record its arguments: Python looks `model.fit` up before it constructs the
    callbacks, which install the patches.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "fit")
    return next((dict(f.f_locals) for f in frames if "epoch_iterator" in f.f_locals), None)


def get_array_inputs(epoch_iterator: Any) -> tuple[Any, int]:
    """Returns the arrays of a `fit` and their number of rows, or None and 0 for other data."""
    adapter = epoch_iterator.data_adapter
    return (
        (adapter._inputs, adapter._num_samples)
        if isinstance(adapter, ArrayDataAdapter)
        else (None, 0)
    )


def slice_arrays(arrays: Any) -> Callable[[int, int], Any]:
    """Returns a function from a range of rows to their tensors, converted as `fit` does it."""
    arrays = keras.tree.lists_to_tuples(array_slicing.convert_to_sliceable(arrays))

    def read_rows(start: int, stop: int, array: Any) -> Any:
        if array is None:
            return None
        rows = array_slicing.convert_to_sliceable(array[start:stop], "tensorflow")
        is_sparse = isinstance(rows, array_slicing.TensorflowSparseWrapper)
        return (
            rows.sparse if is_sparse else rows if tf.is_tensor(rows) else tf.convert_to_tensor(rows)
        )

    return lambda *span: keras.tree.map_structure(functools.partial(read_rows, *span), arrays)


def list_written_handles(graph: tf.Graph) -> list[tf.Tensor]:
    """Returns the handles of the variables that a function without arguments may write."""
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    return [
        handle for index, handle in enumerate(graph.external_captures) if index not in read_only
    ]


def metadata_path(backup: keras.callbacks.BackupAndRestore) -> str:
    return str(backup._training_metadata_path)


def read_together(handles: Sequence[tf.Tensor], dtypes: Sequence[int]) -> list[tf.Tensor]:
    """Reads variables of one device in one eager operation, with no copy."""
    attributes = "N", len(handles), "dtypes", dtypes
    return execute.execute(b"_ReadVariablesOp", len(dtypes), handles, attributes, context.context())


def is_stateful(operation: tf.Operation) -> bool:
    return operation._is_stateful


def is_deterministic() -> bool:
    return is_op_determinism_enabled()


def is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_any_tape_recording() -> bool:
    return record.could_possibly_record()
