"""Patches that stay, from the first of the package's optimizers or callbacks on.

Each `replacement` is called as `replacement(original, *args, **kwargs)`, and must do no more than
that for a model that uses no part of the package.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from tfprobopt.patches.shadow import replaced

_WRAPPERS = keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer
_TARGETS = {
    "train_function": [(keras.Model, "make_train_function")],
    "train_begin": [(keras.callbacks.CallbackList, "on_train_begin")],
    "epoch_logs": [(keras.Model, "_get_metrics_result_or_logs")],
    "progress_bar": [(keras.callbacks.ProgbarLogger, "on_epoch_end")],
    "state_tree": [(keras.Model, "set_state_tree")],
    "automatic_xla": [(keras.Model, "_resolve_auto_jit_compile")],
    "wrapper_loading": [(wrapper, "load_own_variables") for wrapper in _WRAPPERS],
}
_make_train_function = keras.Model.make_train_function


@functools.cache
def install(**replacements: Callable) -> None:
    for target, replacement in replacements.items():
        for owner, name in _TARGETS[target]:
            setattr(owner, name, _wrapped(getattr(owner, name), replacement))


def _wrapped(original: Callable, replacement: Callable) -> Callable:
    return functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))


def keras_train_function(model: keras.Model, step: Callable) -> Any:
    """Returns the train function that Keras makes around `step`. The model stays as it is."""
    with replaced(model, "train_step", step), replaced(model, "train_function", None):
        _make_train_function(model)
        return model.train_function
