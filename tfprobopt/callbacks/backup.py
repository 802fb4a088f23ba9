"""Keeps a callback's progress in the folder of a `BackupAndRestore`, which also deletes it."""

import io
import warnings
import zipfile
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfprobopt.patches.private import metadata_path

gfile = tf.io.gfile
_FORMAT_VERSION, _RELEASED_VERSIONS = 4, (2, 3)
Progress = dict[str, np.ndarray]


class ProgressBackup:
    """Two files take turns, so that one always belongs to the model's backup.

    That backup may be several epochs old under `save_freq`, and a kill may fall between the two.
    """

    def __init__(self, backup: keras.callbacks.BackupAndRestore, name: str) -> None:
        self._backup = backup
        self._paths = [gfile.join(str(backup.backup_dir), f"{name}_{slot}.npz") for slot in (0, 1)]
        self._metadata: bytes | None = None

    def save(self, epochs_done: int, state: Progress) -> None:
        path = metadata_path(self._backup)
        metadata = _read(path) if gfile.exists(path) else b""
        if metadata != self._metadata:  # the model was backed up after the latest file
            self._paths.reverse()
        self._metadata, buffer = metadata, io.BytesIO()
        header = [_FORMAT_VERSION, epochs_done, self._iterations()]
        arrays = {name: np.asarray(value) for name, value in state.items() if "unsaved" not in name}
        # The file format has no bfloat16.
        arrays = {
            n: a.astype("float32") if a.dtype.name == "bfloat16" else a for n, a in arrays.items()
        }
        np.savez(buffer, format=header, **arrays)  # type: ignore[arg-type]
        gfile.makedirs(str(self._backup.backup_dir))
        with gfile.GFile(f"{self._paths[0]}.part", "wb") as file:
            file.write(buffer.getvalue())
        gfile.rename(f"{self._paths[0]}.part", self._paths[0], overwrite=True)

    def load(self, epochs_done: int) -> Progress | None:
        """Returns the latest progress that is not ahead of the model's."""
        usable, damaged = {}, []
        for path in filter(gfile.exists, self._paths):
            try:
                state = dict(np.load(io.BytesIO(_read(path))))
            except zipfile.BadZipFile, EOFError, ValueError:
                damaged.append(path)
                continue
            version, epoch, *iterations = state["format"]
            if version not in (_FORMAT_VERSION, *_RELEASED_VERSIONS):
                raise ValueError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"version {_FORMAT_VERSION}. Use the release that wrote it, or delete the file."
                )
            # Until a resumed run has ended an epoch, Keras labels its backups as epoch 0.
            if iterations[0] <= self._iterations() if iterations else epoch <= epochs_done:
                usable[path] = state
        if damaged and not usable:
            raise ValueError(
                f"{' and '.join(damaged)}: damaged. Delete it to resume with the stopping "
                "criterion started afresh."
            )
        if damaged:
            warnings.warn(f"{damaged[0]} is damaged. Resuming from the other file.", stacklevel=2)
        if not usable:
            return None
        latest = max(usable, key=lambda path: tuple(usable[path]["format"][:0:-1]))
        self._paths.sort(key=lambda path: path != latest)
        return usable[latest]

    def exists(self) -> bool:
        return any(map(gfile.exists, self._paths))

    def _iterations(self) -> int:
        optimizer = self._backup.model.optimizer
        return 0 if optimizer is None else int(optimizer.iterations.numpy())


def find_backup(callbacks: Sequence[keras.callbacks.Callback], name: str) -> ProgressBackup | None:
    backups = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
    return ProgressBackup(backups[0], name) if backups else None


def _read(path: str) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return file.read()
