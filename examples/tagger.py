"""Tags sentences of varying length with a torch embedding under a Keras bidirectional LSTM.

The sentences come from a small grammar in which many words are both noun and verb, so only context tells.
"""

import keras
import numpy as np
import torch
from torch import nn

import bridges as br

EITHER = ["watch", "duck", "fish", "book", "park", "train", "light", "guard"]
WORDS_BY_TAG = {
    "DET": ["the", "a", "every"],
    "ADJ": ["old", "small", "light", "green"],
    "NOUN": [*EITHER, "child", "river"],
    "VERB": [*EITHER, "see", "follow"],
    "ADP": ["near", "behind"],
}
TAGS = list(WORDS_BY_TAG)
WORDS = sorted({word for words in WORDS_BY_TAG.values() for word in words})
random = np.random.default_rng(0)


def noun_phrase():
    return ["DET"] * random.integers(2) + ["ADJ"] * random.integers(3) + ["NOUN"]


def sentence():
    tags = [*noun_phrase(), "VERB", *noun_phrase()]
    for _ in range(random.integers(3)):
        tags += ["ADP", *noun_phrase()]
    words = [random.choice(WORDS_BY_TAG[tag]) for tag in tags]
    return np.array([WORDS.index(word) for word in words]), np.array([TAGS.index(tag) for tag in tags])


def batch(size):
    words, tags = zip(*(sentence() for _ in range(size)))
    return br.Ragged.from_list(words), np.concatenate(tags)


br.seed(0)
context = keras.layers.Bidirectional(keras.layers.LSTM(24, return_sequences=True))
tagger = br.chain(
    br.with_padded(br.chain(nn.Embedding(len(WORDS), 16), context)),
    br.select("data"),
    nn.Linear(48, len(TAGS)),
)
loss = br.wrap(torch.nn.functional.cross_entropy, framework="torch")
optimizer = br.Adam(tagger, lr=0.02, max_grad_norm=1.0)

for _ in range(150):
    words, tags = batch(32)
    scores, backward = tagger.forward(words)
    d_scores, _ = loss.forward(scores, tags)[1]()
    backward(d_scores)
    optimizer.step()

words, tags = batch(500)
print(tagger.summary())
print(f"\nheld-out accuracy: {(tagger(words).argmax(1) == tags).mean():.1%}")
