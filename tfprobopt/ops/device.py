"""What the steps run on. A GPU rounds more, holds more, and makes the host wait for a branch."""

import sys

import tensorflow as tf


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def has_apple_gpu() -> bool:
    return sys.platform == "darwin" and has_gpu()


def multiplies_in_tf32() -> bool:
    """Whether products of float32 matrices may keep only ten bits of each factor."""
    return has_gpu() and tf.config.experimental.tensor_float_32_execution_enabled()
