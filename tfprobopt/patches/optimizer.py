"""A Keras optimizer with plain names for the private parts that a subclass needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.patches.private import moving_averages


class CheckpointEntry(tf.__internal__.tracking.Trackable):
    """A tensor that `tf.train.Checkpoint` saves from `read` and restores through `write`."""

    def __init__(self, read: Callable[[], tf.Tensor], write: Callable[[Any], None]) -> None:
        self._read, self._write = read, write

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": self._read()}

    def _restore_from_tensors(self, tensors: Mapping[str, tf.Tensor]) -> None:
        self._write(tensors["VARIABLE_VALUE"].numpy())


class KerasOptimizer(keras.optimizers.Optimizer):
    _by_position: tf.Module | None = None
    _optional_entries: Mapping[str, CheckpointEntry] = {}

    def named_variables(self) -> dict[str, Any]:
        """Returns everything that is saved, by name."""
        return self.keras_variables()

    def keras_variables(self) -> dict[str, Any]:
        """By name, those that Keras creates for its own options."""
        found = {"iterations": self._iterations}
        if isinstance(self._learning_rate, keras.Variable):
            found["learning_rate"] = self._learning_rate
        lists = {"averages": moving_averages(self), "accumulators": self.accumulators()}
        for name, variables in lists.items():
            found |= {f"{name}.{index}": variable for index, variable in enumerate(variables)}
        return found

    def remove_variables(self, variables: Iterable[keras.Variable]) -> None:
        for variable in variables:
            self._tracker.untrack(variable)

    def accumulators(self) -> list[Any]:
        return list(getattr(self, "_accumulated_gradients", []))

    def own_gradients(self, gradients: Sequence[Any], weights: Sequence[Any], alone: bool) -> list:
        """Aligns the gradients with the trained weights, with Keras's errors and warnings."""
        if alone:
            self._check_variables_are_known(weights)
            self._filter_empty_gradients(gradients, weights)
        passed = dict(zip(map(self._var_key, weights), gradients))
        return [passed.get(self._var_key(weight)) for weight in self._trainable_variables]

    def clipped(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._clip_gradients(gradients)

    def decays(self) -> list[float]:
        decay = float(self.weight_decay or 0)
        return [decay * self._use_weight_decay(weight) for weight in self._trainable_variables]

    def update_averages(self) -> None:
        self._update_model_variables_moving_average(self._trainable_variables)

    def count_batch(self) -> None:
        self._iterations.assign_add(1)

    def batches_seen(self) -> int:
        return int(self._iterations.numpy())

    def checkpoint_as(
        self,
        by_name: Mapping[str, Any],
        by_position: Sequence[Any],
        optional: Mapping[str, CheckpointEntry],
    ) -> None:
        """Replaces Keras's list of variables in checkpoints. One that has it is read by position.

        An entry of `optional` is always restored, and is saved if `named_variables` has its name.
        A checkpoint that was read before `build` is restored here.
        """
        object.__setattr__(self, "_optional_entries", optional)
        for name, entry in optional.items():
            self._handle_deferred_dependencies(name, entry)
        holder = tf.Module()
        for index, entry in enumerate(by_position):
            setattr(holder, str(index), entry)
        object.__setattr__(self, "_by_position", holder)
        for name, entry in by_name.items():
            self._track_trackable(entry, name)
        self._handle_deferred_dependencies("_variables", holder)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        found = super()._trackable_children(save_type, **kwargs)
        if save_type == "checkpoint":
            names = self.named_variables()
            found |= {name: e for name, e in self._optional_entries.items() if name in names}
            return {name: child for name, child in found.items() if name != "_variables"}
        return {name: c for name, c in found.items() if not isinstance(c, CheckpointEntry)}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "_variables":
            return self._by_position
        return self._optional_entries.get(name) or super()._lookup_dependency(name, *args, **kwargs)
