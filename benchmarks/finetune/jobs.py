"""The jobs. Inputs are tiny, so that models of tens of millions of weights fit one core."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import data

TEST_SIZE = 1000
TOPICS = ["computers", "definitions", "politics", "science", "songs-poems", "work"]

RESNET = "hf://timm/resnet18.a1_in1k"
DINO = "hf://facebook/dinov2-small"
MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "hf://distilbert/distilgpt2"


@dataclasses.dataclass(frozen=True)
class Job:
    """A model that returns logits, and its data.

    Attributes:
        rate: The middle one of AdamW's three.
        fresh_head: Whether the last layer is new, and all before it pretrained.
        head_first: Whether that head is trained alone before the run.
    """

    build: Callable[[], keras.Model]
    load: Callable[[], data.Data]
    batch: int
    rate: float
    fresh_head: bool = True
    head_first: bool = False


@functools.cache
def clothes(pixels: int) -> data.Data:
    def prepare(x: np.ndarray, y: np.ndarray) -> data.Arrays:
        return np.repeat((tf.image.resize(x, (pixels, pixels)) - 0.45) / 0.225, 3, -1), y

    train, (x, y) = data.fashion_subset(6400, 0)
    return prepare(*train), prepare(x[:TEST_SIZE], y[:TEST_SIZE])


@functools.cache
def sayings(length: int = 24) -> data.Data:
    """Debian's fortunes, labelled by the file that they are in."""
    texts, labels = data.sayings(TOPICS)
    prepare = keras_hub.models.TextClassifierPreprocessor.from_preset(
        MINILM, sequence_length=length
    )
    x, order = prepare(texts), np.random.default_rng(0).permutation(len(texts))
    return tuple(
        ({name: np.asarray(part)[rows] for name, part in x.items()}, labels[rows])
        for rows in (order[TEST_SIZE:], order[:TEST_SIZE])
    )


@functools.cache
def _load_prose_tokens() -> tuple[np.ndarray, np.ndarray]:
    """GPT-2's tokens that occur in the Jargon File, and that text in their terms."""
    paragraphs = data.shuffled_paragraphs({" ".join(p.split()) for p in data.load_prose()})
    tokens = keras_hub.tokenizers.Tokenizer.from_preset(GPT2)([p + "\n" for p in paragraphs])
    return np.unique(np.concatenate(tokens), return_inverse=True)


def load_prose_windows(length: int = 24) -> data.Data:
    ids = _load_prose_tokens()[1].astype("int32")
    rows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)[:: length + 1]
    return tuple(
        ({"token_ids": part[:, :-1], "padding_mask": part[:, 1:] >= 0}, part[:, 1:])
        for part in (rows[TEST_SIZE // 4 :], rows[: TEST_SIZE // 4])
    )


def resnet(pretrained: bool = True, frozen_norms: bool = False) -> keras.Model:
    base = keras_hub.models.Backbone.from_preset(RESNET, load_weights=pretrained)
    for layer in base.layers if frozen_norms else ():
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    images = keras.Input((32, 32, 3))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(base(images))))


def dino(pixels: int = 42) -> keras.Model:
    base = keras_hub.models.Backbone.from_preset(DINO, image_shape=(pixels, pixels, 3))
    images = keras.Input((pixels, pixels, 3))
    return keras.Model(images, layers.Dense(10)(base({"images": images})[:, 0]))


def minilm(lora_rank: int | None = None) -> keras.Model:
    model = keras_hub.models.TextClassifier.from_preset(
        MINILM, num_classes=len(TOPICS), preprocessor=None
    )
    if lora_rank:
        model.backbone.enable_lora(lora_rank)
    return model


def distilgpt2() -> keras.Model:
    """Its last two blocks train. Its vocabulary is cut to the text's tokens, to save time."""
    whole, kept = keras_hub.models.Backbone.from_preset(GPT2), _load_prose_tokens()[0]
    base = type(whole).from_config(whole.get_config() | {"vocabulary_size": len(kept)})
    table, *others = whole.get_weights()
    base.set_weights([table[kept], *others])
    for layer in base.layers[:-3]:
        layer.trainable = False
    return keras_hub.models.GPT2CausalLM(base, preprocessor=None)


partial = functools.partial
_small_clothes = partial(clothes, 32)

TUNING = {
    "ResNet-18": Job(resnet, _small_clothes, 32, 1e-2),
    "MiniLM": Job(minilm, sayings, 16, 1e-4),
}
HELD_OUT = {
    "DINOv2": Job(dino, partial(clothes, 42), 16, 3e-5),
    "MiniLM, LoRA": Job(partial(minilm, 8), sayings, 16, 3e-3),
    "DistilGPT2": Job(distilgpt2, load_prose_windows, 4, 3e-4, fresh_head=False),
    "ResNet-18, two stages": Job(
        partial(resnet, frozen_norms=True), _small_clothes, 32, 1e-3, head_first=True
    ),
    "ResNet-18 from scratch": Job(
        partial(resnet, pretrained=False), _small_clothes, 32, 1e-3, fresh_head=False
    ),
}
JOBS = TUNING | HELD_OUT
