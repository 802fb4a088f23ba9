"""BackPACK's `SumGradSquared` over a plain PyTorch SGD step, on the timed MLP and CNN."""

import time

import numpy as np
import torch
from backpack import backpack, extend
from backpack.extensions import SumGradSquared
from torch import nn

from benchmarks import runner


def mlp():
    widths = [784, 1000, 500, 250]
    hidden = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(250, 10))


def cnn():
    blocks = [(nn.Conv2d(*pair, 3), nn.ReLU(), nn.MaxPool2d(2)) for pair in [(1, 32), (32, 64)]]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(1600, 10))


def timer(build, extensions):
    model, loss = build(), nn.CrossEntropyLoss()
    if extensions:
        model, loss = extend(model), extend(loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x, y = torch.rand(128, 1, 28, 28), torch.randint(10, (128,))

    def seconds(steps=8):
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with backpack(*extensions):
                loss(model(x), y).backward()
            optimizer.step()
        return (time.perf_counter() - start) / steps

    return seconds


if __name__ == "__main__":
    rows = []
    for build in (mlp, cnn):
        timers = timer(build, []), timer(build, [SumGradSquared()])
        plain, extended = np.array([[seconds() for seconds in timers] for _ in range(12)])[1:].T
        rows.append(
            [
                build.__name__.upper(),
                f"{1000 * np.median(plain):.1f}",
                f"{np.median(extended / plain):.2f}",
            ]
        )
    runner.print_table(["Model", "PyTorch SGD, ms", "BackPACK"], rows)
