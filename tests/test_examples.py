"""The examples, and the Python blocks of the docs, run as they stand."""

import doctest
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfprobopt

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(ROOT / "examples" / name, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


@pytest.mark.parametrize("name", ["quick_start", "transformer", "training_loop"])
def test_classifiers_learn(name):
    assert example(name)["accuracy"] > 0.9


def test_distributed():
    # In a process of its own, as the collectives of two strategies would collide.
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "distributed.py"])
    assert float(re.search(rb"on 2 replicas: (.*)%", printed)[1]) > 90


def test_small_tabular():
    found = example("small_tabular")
    assert 0 < found["stopping"].stopped_epoch < 100
    assert found["loss"] < 0.65 and found["estimate"] == pytest.approx(found["loss"], rel=0.3)


def test_cnn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert example("cnn")["accuracy"] > 0.9
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_variational_inference():
    found = example("variational_inference")
    np.testing.assert_allclose(found["fitted"], found["exact"], atol=0.02)


def test_gan():
    found = example("gan")
    np.testing.assert_allclose(found["mean"], found["MEAN"], atol=1)


def test_policy_gradient():
    distances = example("policy_gradient")["distances"]
    assert np.mean(distances[-50:]) < 0.25 < np.mean(distances[:10])


def test_custom_layer():
    found = example("custom_layer")
    assert (found["without_rule"].exact, found["with_rule"].exact) == ([False] * 2, [True] * 2)
    assert found["loss"] < 0.01


def test_the_manual_builds(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    reference = (tmp_path / "reference" / "index.html").read_text("utf-8")
    functions = [name for name in tfprobopt.__all__ if callable(getattr(tfprobopt, name))]
    for name in [*functions, *(f"plot.{name}" for name in tfprobopt.plot.__all__)]:
        assert f'id="tfprobopt.{name}"' in reference


def test_demo(run):
    _, *rows = run("demo.py", "--seeds", 1, "--epochs", 8)
    assert len(rows) == 4
    assert all(float(row.split()[-1].rstrip("%")) > 50 for row in rows)


def test_train_and_serve(run, tmp_path):
    (tmp_path / "7").mkdir()
    *_, question, request = run("train_and_serve.py", "--export-dir", tmp_path, "--epochs", 5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["7", "8"]

    instances = json.loads(shlex.split(request)[2])["instances"]
    loaded = tf.saved_model.load(tmp_path / "8")
    (scores,) = loaded.signatures["serving_default"](pixels=tf.constant(instances)).values()
    assert question == f"Ask it about a {np.argmax(scores)}:"


@pytest.mark.parametrize(
    "page",
    [pytest.param(PAGES[0], marks=pytest.mark.oldest_keras), *PAGES[1:]],
    ids=lambda page: page.name,
)
def test_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A file, because AutoGraph reads the source of a `tf.function`.
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    fit, data = keras.Model.fit, []

    def noting_fit(model, x, y, **options):
        data[:] = x, y
        return fit(model, x, y, **options)

    monkeypatch.setattr(keras.Model, "fit", noting_fit)
    names = runpy.run_path(script)
    model, (x, y) = names["model"], data or (names["x"], names["y"])
    untrained = keras.models.clone_model(model)
    losses = [np.mean(keras.losses.get(model.loss)(np.c_[y], m(x))) for m in (model, untrained)]
    assert losses[0] < 0.8 * losses[1]


def test_docstring_examples():
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(tfprobopt.__name__)]
    names = {"keras": keras, "np": np}
    failed, attempted = np.sum(
        [doctest.testmod(module, extraglobs=names) for module in modules], axis=0
    )
    assert attempted > 0 == failed


def test_the_first_page_checkpoints_is_interrupted_resumes_and_reports(tmp_path, monkeypatch):
    (recipe,) = BLOCK.findall((ROOT / "docs" / "index.md").read_text("utf-8"))
    assert len(list(filter(None, recipe.splitlines()))) <= 10

    def run_recipe(name, interrupted_epoch=None):
        def raise_interrupt(callback, epoch, logs=None):
            if epoch == interrupted_epoch:
                raise KeyboardInterrupt

        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setattr(keras.callbacks.History, "on_epoch_begin", raise_interrupt)
        keras.utils.set_random_seed(0)
        exec(recipe, names := {})
        return names["stopping"].result, names["model"].get_weights()

    expected, expected_weights = run_recipe("whole")
    with pytest.raises(KeyboardInterrupt):
        run_recipe("resumed", expected.best_epoch + 2)
    result, weights = run_recipe("resumed")
    assert str(result) == str(expected) and result.estimates["accuracy"].value > 0.9
    np.testing.assert_equal(weights, expected_weights)
    np.testing.assert_equal(keras.models.load_model("best.keras").get_weights(), weights)
