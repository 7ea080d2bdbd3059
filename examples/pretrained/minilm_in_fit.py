"""Fine-tunes MiniLM, a torch sentence encoder, under a Keras head in `fit`."""

import keras
import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import bridges as br

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# Made-up requests. The task is to tell whether one is negated, which the pretrained encoder barely sees.
DEEDS = [
    "cancel my order",
    "renew the plan",
    "ship the parcel today",
    "charge my card",
    "close the account",
    "send a reminder",
    "change the address",
    "book the flight",
    "delete my photos",
    "call me back",
]
FORMS = {
    "please {}": 0,
    "do {} now": 0,
    "I want you to {}": 0,
    "please don't {}": 1,
    "never {}": 1,
    "I do not want you to {}": 1,
}

br.seed(0)
tokenizer, minilm = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)


def examples(deeds):
    texts = [form.format(deed) for deed in deeds for form in FORMS]
    return tokenizer(texts, padding=True, return_tensors="np"), np.tile(list(FORMS.values()), len(deeds))


(train, train_labels), (test, test_labels) = examples(DEEDS[:7]), examples(DEEDS[7:])

encoder = br.as_keras(br.chain(br.unpack(minilm), br.select("last_hidden_state")))
head = keras.layers.Dense(2)
tokens = {name: keras.Input((None,), dtype="int64", name=name) for name in train}
pooled = keras.layers.GlobalAveragePooling1D()(encoder(tokens), mask=tokens["attention_mask"])
model = keras.Model(tokens, head(pooled))
model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
before = minilm.embeddings.word_embeddings.weight.detach().clone()
model.fit(train, train_labels, batch_size=8, epochs=4, verbose=2)
logits = model.predict(test, verbose=0)

# The torch model itself has been trained, and gives the same logits with no bridge.
assert not torch.equal(minilm.embeddings.word_embeddings.weight, before)
with torch.no_grad():
    batch = {name: torch.tensor(values) for name, values in test.items()}
    mask = batch["attention_mask"][..., None]
    native = (minilm(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
kernel, bias = head.get_weights()
np.testing.assert_allclose(logits, native.numpy() @ kernel + bias, atol=1e-4)
print(f"held-out accuracy: {(logits.argmax(1) == test_labels).mean():.1%}")
