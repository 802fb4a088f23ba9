"""Temporary replacement of a method, safe when replica threads interleave."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

_ABSENT = object()
_lock = threading.Lock()


class _Shadow:
    """Calls the innermost replacement that the calling thread installed, else the original."""

    def __init__(self, owner: Any, name: str) -> None:
        self.original = getattr(owner, name)
        self.displaced = vars(owner).get(name, _ABSENT)
        self.replacements: list[tuple[int | None, Callable]] = []
        # Keras and AutoGraph inspect names and signatures.
        functools.update_wrapper(self, self.original, updated=())

    @tf.autograph.experimental.do_not_convert
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for thread, replacement in reversed(self.replacements[:]):
            if thread in (None, threading.get_ident()):
                return replacement(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)

    def __get__(self, instance: Any, owner: type) -> Callable:
        return self if instance is None else types.MethodType(self, instance)


@contextlib.contextmanager
def shadow(
    owners: Iterable[Any], name: str, replacement: Callable, all_threads: bool = False
) -> Iterator[None]:
    """Sends calls of each owner's method `name` to `replacement(original, *args, **kwargs)`.

    An owner is an instance or a class. It is left as it was found when the last thread leaves.
    """
    entry = None if all_threads else threading.get_ident(), replacement
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(_install(owner, name, entry))
        yield


@contextlib.contextmanager
def _install(owner: Any, name: str, entry: tuple[int | None, Callable]) -> Iterator[None]:
    with _lock:
        active = vars(owner).get(name)
        if not isinstance(active, _Shadow):
            active = _Shadow(owner, name)
            _put(owner, name, active)
        active.replacements.append(entry)
    try:
        yield
    finally:
        with _lock:
            active.replacements.remove(entry)
            if not active.replacements:
                _put(owner, name, active.displaced)


@contextlib.contextmanager
def replaced(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for all threads, unseen by Keras's tracking."""
    displaced = vars(instance).get(name, _ABSENT)
    _put(instance, name, value)
    try:
        yield
    finally:
        _put(instance, name, displaced)


def _put(owner: Any, name: str, value: Any) -> None:
    # An instance's `__setattr__` would let Keras track the value as part of the model.
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
