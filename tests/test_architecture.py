"""The package has the shape that docs/architecture.md describes."""

import ast
import dataclasses
import re
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from subjects import Subject, assert_weights, loss

import tfprobopt
from tfprobopt.linesearch.directions import DIRECTIONS
from tfprobopt.linesearch.directions.base import Direction

ROOT = Path(tfprobopt.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
TREES = {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def test_imports_point_down_the_documented_list():
    rows = re.findall(r"^\| (`.*?) \|", PAGE.split("## Layout")[1].split("##")[0], re.MULTILINE)
    rank = {name: row for row, cell in enumerate(rows) for name in re.findall(r"`(\w+)", cell)}
    for path, tree in TREES.items():
        modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        parts = {module.split(".")[1] for module in modules if module.startswith("tfprobopt.")}
        own = path.parts[0].removesuffix(".py")
        assert own == "__init__" or all(rank[part] > rank[own] for part in parts - {own}), path


def private_names(tree):
    """Those of Keras and TensorFlow that are used, overridden, or looked up by a string."""
    foreign = [keras.optimizers.SGD(use_ema=True), keras.Model(), keras.callbacks.SwapEMAWeights()]
    foreign[0].build([keras.Variable(0.0)])
    foreign += [keras.callbacks.BackupAndRestore("unused"), tf.GradientTape()]
    known = {name for thing in foreign for name in dir(thing) if re.match("_[a-z]", name)}
    for node in ast.walk(tree):
        name = getattr(node, "attr", None) or getattr(node, "name", getattr(node, "value", None))
        on_self = getattr(getattr(node, "value", None), "id", None) == "self"
        if isinstance(name, str) and name in known:
            yield name, on_self or isinstance(node, ast.FunctionDef)
        if isinstance(node, ast.ImportFrom) and re.match(r"tensorflow\.|keras\.src", node.module):
            yield from ((alias.name, False) for alias in node.names)


def test_private_names_are_in_one_folder_and_listed():
    patches = ast.Module([tree for path, tree in TREES.items() if path.parts[0] == "patches"])
    others = ast.Module([tree for path, tree in TREES.items() if path.parts[0] != "patches"])
    used = {name for name, _ in private_names(patches)}
    assert len(used) > 15 and not {name for name in used if f"{name}`" not in PAGE}
    assert not {name for name, own in private_names(others) if not own}


@dataclasses.dataclass(frozen=True)
class SignMomentum(Direction):
    normalized, ambition = True, 2.6

    def init(self, weights):
        return [tf.zeros_like(weight) for weight in weights]

    def update(self, slots, inputs):
        means = [0.1 * mean + gradient for mean, gradient in zip(slots, inputs.gradients)]
        return [tf.sign(mean) for mean in means], means


def test_a_direction_is_one_class_and_one_line(monkeypatch, tmp_path):
    monkeypatch.setitem(DIRECTIONS, "sign", SignMomentum())
    subject = Subject(lambda: tfprobopt.ProbLineSearch(direction="sign"))
    model, data = subject.model(), subject.data(100)
    subject.fit(model, *data)
    assert loss(model, *data) < 0.15
    assert np.unique(np.abs(model.optimizer.state.read().method.direction.vectors[0])) == [1]

    model.save_weights(tmp_path / "model.weights.h5")
    subject.fit(model)
    expected = model.get_weights()
    model.load_weights(tmp_path / "model.weights.h5")
    subject.fit(model)
    assert_weights(model, expected)
