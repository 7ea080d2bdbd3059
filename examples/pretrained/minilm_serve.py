"""Serves the file that minilm_export.py wrote, with only onnxruntime and the tokenizer."""

import json
import math
import sys
from pathlib import Path

import onnxruntime
from tokenizers import Tokenizer

folder = Path(sys.argv[1])
session = onnxruntime.InferenceSession(folder / "model.onnx")
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.enable_padding()


def classify(texts):
    encoded = tokenizer.encode_batch(texts)
    inputs = {
        "input_ids": [each.ids for each in encoded],
        "token_type_ids": [each.type_ids for each in encoded],
        "attention_mask": [each.attention_mask for each in encoded],
    }
    return session.run(["output"], inputs)[0]


expected = json.loads((folder / "expected.json").read_text())
for text, logits in zip(expected, classify(list(expected))):
    assert all(math.isclose(served, live, abs_tol=1e-4) for served, live in zip(logits, expected[text]))
    print(f"{'negated' if logits.argmax() else 'plain':8} {text}")
assert not {"bridges", "jax", "keras", "tensorflow", "torch", "transformers"} & sys.modules.keys()
