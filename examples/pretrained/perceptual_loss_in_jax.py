"""Recovers a photograph from its ResNet-50 features: a torch model as a loss under `jax.jit`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import AutoModel

import bridges as br

PICTURE = sys.argv[1] if len(sys.argv) > 1 else "perceptual_loss.png"
MEAN, SPREAD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
LEVELS = (0, 1, 2)

photo = Image.fromarray(load_sample_image("china.jpg")).resize((128, 128), box=(0, 0, 427, 427))
target = np.asarray(photo, "float32") / 255
resnet = AutoModel.from_pretrained("microsoft/resnet-50")
hosted = br.as_jax(br.chain(br.frozen(resnet), br.select("hidden_states")))


def pixels(image):
    return ((image - MEAN) / SPREAD).transpose(2, 0, 1)[None]


def distance(found, wanted):
    return sum(((found[level] - wanted[level]) ** 2).mean() for level in LEVELS)


wanted, optimizer = hosted({}, pixels(target), output_hidden_states=True), optax.adam(0.05)


def loss(x):
    return distance(hosted({}, x, output_hidden_states=True), wanted)


@jax.jit
def step(image, moments):
    value, gradient = jax.value_and_grad(lambda image: loss(pixels(image)))(image)
    updates, moments = optimizer.update(gradient, moments)
    return jnp.clip(image + updates, 0, 1), moments, value


start = image = 0.4 + 0.2 * jax.random.uniform(jax.random.key(0), target.shape)

# torch alone gives the same gradient.
x, y = (torch.tensor(np.ascontiguousarray(pixels(each)), requires_grad=True) for each in (start, target))
[native] = torch.autograd.grad(
    distance(*(resnet(t, output_hidden_states=True).hidden_states for t in (x, y))), x
)
np.testing.assert_allclose(jax.jit(jax.grad(loss))(pixels(start)), native, atol=1e-7)

moments, values = optimizer.init(image), []
for _ in range(200):
    image, moments, value = step(image, moments)
    values.append(value)
assert values[-1] < values[0] / 10
Image.fromarray(np.uint8(255 * np.hstack([start, image, target]))).save(PICTURE)
print(f"loss {values[0]:.3f} -> {values[-1]:.3f}. {PICTURE} shows the start, the result and the photograph")
