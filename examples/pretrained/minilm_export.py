"""Fine-tunes MiniLM under a Keras head, and exports both as one ONNX file for minilm_serve.py."""

import json
import runpy
import sys
from pathlib import Path

import bridges as br

folder = Path(sys.argv[1])
trained = runpy.run_path(str(Path(__file__).with_name("minilm_in_fit.py")))
model, tokenizer = trained["model"], trained["tokenizer"]

example = tokenizer(["please call me back"], return_tensors="np")
br.export(model, folder / "model.onnx", br.OpenAxes(dict(example), "batch", "tokens"))
tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))

# The server checks itself against these answers of the live model, on another batch size and length.
texts = ["never book the flight", "please delete my photos", "I do not want you to call me back at night"]
logits = model.predict(dict(tokenizer(texts, padding=True, return_tensors="np")), verbose=0)
(folder / "expected.json").write_text(json.dumps(dict(zip(texts, logits.tolist()))))
print(f"wrote {folder / 'model.onnx'}")
