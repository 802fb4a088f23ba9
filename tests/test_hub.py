"""keras-hub's tasks work as they come. The models are tiny and random, so nothing is downloaded."""

import runpy
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pytest
from keras_hub import models

import tfprobopt

pytestmark = pytest.mark.oldest_keras
WORDS = ["good", "bad", "a", "very", "film", "book", "song"]


def reviews(count, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    others = random.choice(WORDS[2:], (count, 3))
    return [" ".join(random.permutation([WORDS[y], *r])) for y, r in zip(labels, others)], labels


def text_classifier():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = keras_hub.tokenizers.BertTokenizer(vocabulary)
    backbone = models.BertBackbone(len(vocabulary), 1, 2, 16, 32, max_sequence_length=8)
    return models.BertTextClassifier(
        backbone, 2, models.BertTextClassifierPreprocessor(tokenizer, 8)
    )


def accuracy(model, x, y):
    return np.mean(model.predict(x, verbose=0).argmax(-1) == y)


def test_a_classifier_learns_from_text_stops_and_becomes_a_preset(tmp_path):
    model, (x, y), test = text_classifier(), reviews(320), reviews(64, 1)
    model.compile(tfprobopt.ProbLineSearchRMSprop())
    history = model.fit(x, y, 16, epochs=5, callbacks=[tfprobopt.EBStopping()], verbose=0).history
    assert accuracy(model, *test) == 1
    assert history["estimated_test_loss"][-1] < 0.1

    model.save_to_preset(tmp_path)
    loaded = models.TextClassifier.from_preset(str(tmp_path))
    np.testing.assert_allclose(*(m.predict(test[0], verbose=0) for m in (loaded, model)), atol=1e-5)


def test_lora_trains_on_a_quantized_base():
    model, (x, y) = text_classifier(), reviews(320)
    model.compile(keras.optimizers.Adam(0.003))
    model.fit(x, 1 - y, 16, epochs=5, verbose=0)
    model.backbone.quantize("int8")
    model.backbone.enable_lora(2)
    frozen = [weight.numpy() for weight in model.non_trainable_weights]
    model.compile(tfprobopt.ProbLineSearchRMSprop())
    model.fit(x, y, 16, epochs=3, callbacks=[tfprobopt.EBStopping()], verbose=0)
    assert accuracy(model, *reviews(64, 1)) == 1
    assert all(w.numpy().any() for w in model.trainable_weights if "lora_kernel_b" in w.path)
    np.testing.assert_equal([weight.numpy() for weight in model.non_trainable_weights], frozen)


def test_a_language_model_with_tied_embeddings_learns_from_padded_text():
    vocabulary = {token: index for index, token in enumerate(["!", *"abcd", "ab", "<|endoftext|>"])}
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer(vocabulary, merges=["a b"])
    backbone = models.GPT2Backbone(len(vocabulary), 1, 2, 16, 32, max_sequence_length=8)
    model = models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, 8))
    model.compile(tfprobopt.ProbLineSearchSOAP(), sampler="greedy")
    model.fit(["abcdc", "dca"] * 80, batch_size=8, epochs=5, verbose=0)
    assert model.generate(["ab", "d"]) == ["abcdc", "dca"]


def test_an_image_classifier_trains_its_head_and_then_all_layers():
    random = np.random.default_rng(0)
    y = random.integers(2, size=400)
    x = random.integers(128, size=(400, 12, 12, 3)) + 128 * np.eye(3)[y][:, None, None]
    backbone = models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=(8, 8, 3)
    )
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    model = models.ResNetImageClassifier(
        backbone, 2, models.ResNetImageClassifierPreprocessor(converter)
    )
    for trainable in (False, True):
        backbone.trainable, before = trainable, backbone.get_weights()
        model.compile(tfprobopt.ProbLineSearchRMSprop())
        model.fit(x[:320].astype("uint8"), y[:320], 16, epochs=2, verbose=0)
        assert np.array_equal(backbone.get_weights()[0], before[0]) != trainable
    assert accuracy(model, x[320:].astype("uint8"), y[320:]) == 1


def test_the_example(tmp_path, monkeypatch):
    texts, labels = reviews(800)
    for label, topic in enumerate(WORDS[:2]):
        (tmp_path / topic).write_text("\n%\n".join(np.array(texts)[labels == label]), "utf-8")
    text_classifier().save_to_preset(tmp_path / "preset")
    options = ["--preset", tmp_path / "preset", "--data", tmp_path, "--topics", *WORDS[:2]]
    monkeypatch.setattr("sys.argv", ["fine_tune.py", *map(str, options)])
    assert runpy.run_path(Path(__file__).parents[1] / "examples" / "fine_tune.py")["accuracy"] == 1
