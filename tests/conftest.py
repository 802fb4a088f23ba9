import gc
import os

# Two workers share two cores, and tiny tensors gain nothing from threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
# Compiling takes the tests far longer than running.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis  # noqa: E402
import keras  # noqa: E402
import pytest  # noqa: E402
import tensorflow as tf  # noqa: E402

for gpu in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)  # the workers share it
tf.config.experimental.enable_tensor_float_32_execution(False)  # the oracles need all of float32
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
hypothesis.settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")
# Tracing allocates so many objects that the collector would take a good part of the time.
gc.freeze()
gc.set_threshold(100_000)


def pytest_report_header():
    return f"Keras {keras.__version__}, TensorFlow {tf.__version__}"


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")


@pytest.fixture
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


@pytest.fixture(scope="session")
def strategy():
    """One for all tests, as the collective operations of two would get the same keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
