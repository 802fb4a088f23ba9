"""Trains a digit classifier, and exports it as the next version of a model for TF Serving."""

import argparse
import json
import shlex
from pathlib import Path

import keras
from sklearn import datasets, model_selection

import tfprobopt

OPTIMIZERS = {"rmsprop": tfprobopt.ProbLineSearchRMSprop, "sgd": tfprobopt.ProbLineSearchSGD}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export-dir", type=Path, default=Path("exports/digits"))
    parser.add_argument("--name", default="digits", help="the model's name on the server")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="rmsprop")
    parser.add_argument("--epochs", type=int, default=100, help="the most that training may take")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def export(model, folder):
    """TF Serving loads the highest number at once, so a version is renamed only when complete."""
    folder.mkdir(parents=True, exist_ok=True)
    version = 1 + max((int(p.name) for p in folder.iterdir() if p.name.isdecimal()), default=0)
    model.export(folder / "incomplete", verbose=False)
    return (folder / "incomplete").rename(folder / str(version))


def main():
    options = parse_options()
    keras.utils.set_random_seed(options.seed)
    x, x_test, y, y_test = model_selection.train_test_split(*datasets.load_digits(return_X_y=True))
    model = keras.Sequential(
        [
            keras.Input((64,), name="pixels"),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    optimizer = OPTIMIZERS[options.optimizer]()
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    stopping = tfprobopt.EBStopping(verbose=1)
    model.fit(x, y, options.batch_size, options.epochs, verbose=2, callbacks=[stopping])
    print(f"Test accuracy: {model.evaluate(x_test, y_test, verbose=0)[1]:.1%}")

    folder = options.export_dir.resolve()
    print(f"Exported to {export(model, folder)}\n\nServe it:")
    flags = ["--rest_api_port=8501", f"--model_name={options.name}", f"--model_base_path={folder}"]
    print(shlex.join(["tensorflow_model_server", *flags]))
    print(f"\nAsk it about a {y_test[0]}:")
    request = json.dumps({"instances": x_test[:1].tolist()})
    print(
        shlex.join(
            ["curl", "-d", request, f"http://localhost:8501/v1/models/{options.name}:predict"]
        )
    )


if __name__ == "__main__":
    main()
