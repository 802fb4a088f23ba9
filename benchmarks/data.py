"""Real data that needs no download. Each loader returns (x, y), (x_test, y_test)."""

import functools
import gzip
import importlib.metadata
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from keras import tree
from sklearn import datasets, preprocessing
from sklearn.feature_extraction.image import extract_patches_2d

Arrays = tuple[np.ndarray, np.ndarray]
Data = tuple[Arrays, Arrays]
ALPHABET = 96
JARGON_FILE = Path("/usr/share/doc/jargon-text/jargon.txt.gz")
SYMPY_VERSION = "1.14.0"
FORTUNES = Path("/usr/share/games/fortunes")

# Debian's dataset-fashion-mnist installs here. MNIST's files have the same names and format.
IMAGE_FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@functools.cache
def fashion_mnist():
    if not IMAGE_FOLDER.is_dir():
        raise SystemExit(
            f"{IMAGE_FOLDER} does not exist. Install Debian's dataset-fashion-mnist, or set "
            "FASHION_MNIST to a folder with the four IDX files."
        )

    def read(name, header):
        return np.frombuffer(gzip.decompress((IMAGE_FOLDER / name).read_bytes()), "u1", -1, header)

    return tuple(
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1) / np.float32(255),
            read(f"{part}-labels-idx1-ubyte.gz", 8).astype("int32"),
        )
        for part in ("train", "t10k")
    )


@functools.cache
def small_fashion() -> Data:
    """Fashion-MNIST at 14 × 14 pixels, flattened."""
    return tuple(
        (x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196), y) for x, y in fashion_mnist()
    )


def fashion_subset(size, seed):
    (x, y), test = fashion_mnist()
    chosen = np.random.default_rng(seed).permutation(len(x))[:size]
    return (x[chosen], y[chosen]), test


def drawn(examples: tuple, size: int, seed: int) -> Data:
    """Returns `size` of the examples at random, and the rest. They may be in any structure."""
    order = np.random.default_rng(seed).permutation(len(tree.flatten(examples)[0]))
    return take(examples, order[:size]), take(examples, order[size:])


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """An iterator waits for its autotuner to wake before it ends, which blurs an epoch's time."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def take(examples: Any, rows: Any) -> Any:
    return tree.map_structure(lambda array: array[rows], examples)


def split(x, y, size, seed):
    """Draws `size` training examples, and standardises the features by them."""
    parts = drawn((x, y), size, seed)
    scaler = preprocessing.StandardScaler().fit(parts[0][0])
    return tuple((scaler.transform(x).astype("float32"), y) for x, y in parts)


def wdbc(seed, size=200):
    """Breast-cancer diagnoses, with all products of two features (thesis §6.3.3)."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return split(
        preprocessing.PolynomialFeatures(2, include_bias=False).fit_transform(x), y, size, seed
    )


def _plotnine(name: str) -> pd.DataFrame:
    package = importlib.metadata.distribution("plotnine")
    return pd.read_csv(package.locate_file(f"plotnine/data/{name}.csv"))


@functools.cache
def _diamonds() -> pd.DataFrame:
    """The prices and grades of 53,940 diamonds (Wickham's ggplot2), as plotnine ships them."""
    # A few stones have a length of zero or of several centimetres.
    return _plotnine("diamonds").query("0 < x < 11 and 0 < y < 11 and 2 < z < 8")


def diamond_prices(size: int, seed: int) -> Data:
    """The target is the standardised logarithm of the price."""
    table = _diamonds()
    y = preprocessing.scale(np.log(table["price"])).astype("float32")
    return split(pd.get_dummies(table.drop(columns="price")).to_numpy(float), y, size, seed)


def diamond_cuts(size: int, seed: int) -> Data:
    """The target is one of five grades of the cut."""
    table = _diamonds()
    y = pd.factorize(table["cut"])[0].astype("int32")
    return split(pd.get_dummies(table.drop(columns="cut")).to_numpy(float), y, size, seed)


def shuffled_paragraphs(distinct: set[str]) -> list[str]:
    paragraphs = sorted(distinct)
    np.random.default_rng(0).shuffle(paragraphs)
    return paragraphs


def _next_characters(distinct: set[str], length: int, stride: int) -> Data:
    """Windows of text, with each next character as the target. A tenth is for the test."""
    text = "\n".join(" ".join(paragraph.split()) for paragraph in shuffled_paragraphs(distinct))
    ids = (np.frombuffer(text.encode("ascii", "replace"), "u1").astype("int32") - 31).clip(0, 95)
    train, test = (
        np.lib.stride_tricks.sliding_window_view(part, length + 1)
        for part in np.split(ids, [len(ids) * 9 // 10])
    )
    return (train[::stride, :-1], train[::stride, 1:]), (test[::length, :-1], test[::length, 1:])


def load_prose() -> list[str]:
    """Returns the first 500,000 characters of the Jargon File 4.4.7, in paragraphs."""
    if not JARGON_FILE.exists():
        raise SystemExit(f"{JARGON_FILE} does not exist. Install Debian's jargon-text.")
    return gzip.decompress(JARGON_FILE.read_bytes()).decode("utf-8")[:500_000].split("\n\n")


@functools.cache
def characters(length: int) -> Data:
    return _next_characters(set(load_prose()), length, 4)


def source_characters(length: int) -> Data:
    """The modules at the top of SymPy's subpackages from "a" to "m"."""
    package = importlib.metadata.distribution("sympy")
    if package.version != SYMPY_VERSION:
        raise SystemExit(f"Install sympy=={SYMPY_VERSION}. Found: sympy=={package.version}")
    paths = Path(package.locate_file("sympy")).glob("[a-m]*/*.py")
    blocks = {block for path in paths for block in path.read_text("utf-8").split("\n\n")}
    return _next_characters(blocks, length, length)


def sayings(subjects: Sequence[str] = ()) -> tuple[list[str], np.ndarray]:
    """Debian's fortunes, labelled by the file that they are in. All of them by default."""
    if not FORTUNES.is_dir():
        raise SystemExit(f"{FORTUNES} does not exist. Install Debian's fortunes.")
    subjects = subjects or sorted(path.stem for path in FORTUNES.glob("*.dat"))
    files = [(FORTUNES / subject).read_text("latin-1").split("\n%\n") for subject in subjects]
    texts = [" ".join(text.split()) for file in files for text in file]
    return texts, np.repeat(np.arange(len(files), dtype="int32"), list(map(len, files)))


def saying_characters(length: int) -> Data:
    return _next_characters(set(sayings()[0]), length, length // 2)


def saying_words(length: int, vocabulary: int) -> Data:
    """Each saying's first words, hashed. The target is its file."""
    texts, labels = sayings()
    ids = np.zeros((len(texts), length), "int32")
    for row, text in zip(ids, texts):
        words = re.findall(rb"\w+", text.lower().encode())[:length]
        row[: len(words)] = [1 + zlib.crc32(word) % (vocabulary - 1) for word in words]
    return _random_split(ids, labels, 2000)


def house_sales() -> Data:
    """Monthly sales in Texan cities (from ggplot2). The inputs are city, year and month."""
    table = _plotnine("txhousing").dropna(subset=["sales", "volume", "median"])
    x = np.stack([pd.factorize(table[name])[0] for name in ("city", "year", "month")], 1)
    y = preprocessing.scale(np.log(table[["sales", "volume", "median"]]))
    return _random_split(x.astype("int32"), y.astype("float32"), 1500)


def photograph() -> Data:
    """The colour of each pixel, from sines and cosines of its place."""
    image = datasets.load_sample_image("china.jpg")
    places = np.indices(image.shape[:2]).reshape(2, -1).T / image.shape[1]
    angles = places @ np.random.default_rng(0).normal(0, 30, (2, 24))
    x = np.hstack([np.sin(angles), np.cos(angles)]).astype("float32")
    return _random_split(x, image.reshape(-1, 3) / np.float32(255), 4000)


def noisy_patches(size: int = 12) -> Data:
    """Patches of two photographs, with and without noise. The test has the rightmost ones."""
    images = np.vstack(datasets.load_sample_images().images) / np.float32(255)
    random = np.random.default_rng(0)

    def draw(part: np.ndarray, count: int) -> Arrays:
        clean = extract_patches_2d(part, (size, size), max_patches=count, random_state=0)
        return clean + 0.1 * random.standard_normal(clean.shape, "float32"), clean

    return draw(images[:, :540], 32000), draw(images[:, 540:], 500)


def _random_split(x: np.ndarray, y: np.ndarray, test_size: int) -> Data:
    test, train = drawn((x, y), test_size, 0)
    return train, test
