"""Changes ResNet-50's answer with an edit too small to see, by `scipy.optimize` on NumPy arrays."""

import numpy as np
import scipy.optimize
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

import bridges as br

MEAN, SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
MAX_EDIT = 2 / 255

photo = (
    np.asarray(Image.fromarray(load_sample_image("flower.jpg")).resize((224, 224))).transpose(2, 0, 1) / 255
)
resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
goal = np.array([resnet.config.label2id["teapot"]])
model = br.frozen(resnet)


def pixels(edit):
    return ((photo + edit.reshape(photo.shape) - MEAN) / SPREAD)[None]


def loss_and_gradient(edit):
    output, backward = model.forward(pixels(edit), labels=goal)
    [d_pixels] = backward({"loss": 1.0}).args
    return output.loss, (d_pixels / SPREAD).ravel()


def native(edit):
    x = torch.tensor(pixels(edit), requires_grad=True)
    output = resnet(x.float(), labels=torch.tensor(goal))
    gradient = torch.autograd.grad(output.loss, x)[0].numpy() / SPREAD
    return resnet.config.id2label[output.logits.argmax().item()], gradient.ravel()


start = np.zeros(photo.size)
before, expected = native(start)
np.testing.assert_allclose(loss_and_gradient(start)[1], expected, atol=1e-5)
bounds = scipy.optimize.Bounds(-MAX_EDIT, MAX_EDIT)
result = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"maxiter": 20})
after = native(result.x)[0]
assert after == "teapot"
print(f"{before} -> {after}, with no pixel changed by more than {255 * abs(result.x).max():.0f} of 255")
