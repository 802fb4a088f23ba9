"""Fine-tunes all layers of a pretrained text encoder to tell four topics apart.

It needs the `finetune` extra and Debian's `fortunes`, and downloads 90 MB.
"""

import argparse
from pathlib import Path

import keras_hub
import numpy as np

import tfprobopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="hf://sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--data", type=Path, default="/usr/share/games/fortunes")
parser.add_argument("--topics", nargs="+", default=["food", "law", "linux", "love"])
options = parser.parse_args()

files = [(options.data / topic).read_text("latin-1").split("\n%\n") for topic in options.topics]
rows = [(text, label) for label, texts in enumerate(files) for text in texts]
np.random.default_rng(0).shuffle(rows)
texts, labels = map(list, zip(*rows))
tested = len(rows) // 5

model = keras_hub.models.TextClassifier.from_preset(options.preset, num_classes=len(files))
model.preprocessor.sequence_length = min(model.preprocessor.sequence_length, 32)
model.compile(tfprobopt.ProbLineSearchRMSprop())
model.fit(texts[tested:], labels[tested:], 16, epochs=3, callbacks=[tfprobopt.EBStopping()])

_, accuracy = model.evaluate(texts[:tested], labels[:tested], 16, verbose=0)
print(f"Test accuracy: {accuracy:.1%}")
