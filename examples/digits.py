"""Trains a torch encoder and a Keras head together, on NumPy batches of scikit-learn's digits."""

import keras
import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import bridges as br

EPOCHS, BATCH = 20, 64

br.seed(0)
digits = load_digits()
train_x, test_x, train_y, test_y = train_test_split(
    digits.images[:, None] / 16, digits.target, test_size=0.25, random_state=0, stratify=digits.target
)

encoder = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
)
head = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)])
classifier = br.chain(encoder, head)
loss = br.wrap(torch.nn.functional.cross_entropy, framework="torch")
# Takes (images, labels): the images go through the classifier, and both results go to the loss.
objective = br.chain(br.fork(br.chain(br.select(0), classifier), br.select(1)), br.unpack(loss))
optimizer = br.Adam(objective, lr=3e-3)

with br.record_transfers() as log:
    for _ in (progress := trange(EPOCHS, desc="epochs")):
        for rows in np.array_split(np.random.permutation(len(train_x)), len(train_x) // BATCH):
            value, backward = objective.forward(train_x[rows], train_y[rows])
            backward(inputs=False)
            optimizer.step()
        progress.set_postfix(loss=float(value))

print(classifier.summary(), log, sep="\n\n")
print(f"\nheld-out accuracy: {(classifier(test_x).argmax(1) == test_y).mean():.1%}")
