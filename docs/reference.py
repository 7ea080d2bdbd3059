"""Prints the API reference from the docstrings: `make docs` writes it to api.md."""

import functools
import inspect
import re
import textwrap

import bridges as br
import bridges.testing
from bridges.autodiff.derivatives import Derivative
from bridges.frameworks.jax.host import JaxHost
from bridges.frameworks.keras.host import KerasHost
from bridges.frameworks.thinc.host import ThincHost
from bridges.frameworks.torch.host import TorchHost
from bridges.training.optimizers import Optimizer

RETURNED = {cls.__name__: cls for cls in (Derivative, Optimizer, TorchHost, KerasHost, JaxHost, ThincHost)}
SECTIONS = {
    "Arrays": "convert to_numpy to_cupy to_torch to_tensorflow to_jax to_paddle empty record_transfers Transfer TransferLog",
    "Models": "wrap Model Derivative ArgsKwargs seed profile",
    "Pipelines": "chain residual add concatenate fork parallel select permute unpack frozen with_cpu with_device custom with_padded Ragged Padded",
    "Optimizers and checkpoints": "Optimizer SGD Adam AdamW save load",
    "Export": "export OpenAxes",
    "Hosts": "as_torch TorchHost as_keras KerasHost as_jax JaxHost as_thinc ThincHost",
    "GPU": "gpu_available share_gpu_memory",
    "Extending": "register_framework Framework Arrays Shim PyTorchShim TensorFlowShim JaxShim PaddleShim ThincShim "
    + " ".join(f"testing.{name}" for name in bridges.testing.__all__),
    "Errors": " ".join(name for name in br.__all__ if name.endswith("Error")),
}
MEMBERS = {
    "TransferLog": "copies",
    "Model": "__call__ forward apply parameters state gradients zero_grad use_params to copy summary",
    "Derivative": "__call__ penalty vjp",
    "Ragged": "from_list to_list to_padded to_native with_data",
    "Padded": "from_list to_list to_ragged mask",
    "Optimizer": "step zero_grad averages",
    "KerasHost": "refresh compute_output_shape",
    "JaxHost": "params state __call__ train penalty apply assign as_nnx as_equinox",
    "Shim": "model",
    "JaxShim": "params",
}
CONSTRUCTED = {"Transfer", "ArgsKwargs", "OpenAxes", "Ragged", "Padded", "SGD", "Adam", "AdamW", "Framework"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def as_markdown(docstring):
    def as_list(section):
        items = re.sub(r"\n +", " ", textwrap.dedent(section[2]))
        return f"{section[1]}:\n\n" + re.sub(r"(?m)^(\w+): ", r"- `\1`: ", items)

    return re.sub(r"(?m)^(Args|Attributes):\n((?:    .*\n?)+)", as_list, inspect.cleandoc(docstring))


def entry(name, item, level):
    if isinstance(item, type) and issubclass(item, Exception):
        name += f"({', '.join(base.__name__ for base in item.__bases__)})"
    elif name in CONSTRUCTED or not isinstance(item, type | property):
        name += signature(item)
    return f"{'#' * level} `{name}`\n\n{as_markdown(item.__doc__)}"


def entries():
    yield "# API reference"
    yield f"`make docs` writes this page from the docstrings. All names are in `bridges`, except for the classes that are only\nreturned or inherited from: {', '.join(f'`{name}`' for name in RETURNED)}."
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            item = RETURNED.get(name) or functools.reduce(getattr, name.split("."), br)
            yield entry(name, item, 3)
            for member in MEMBERS.get(name, "").split():
                yield entry(f"{name}.{member}", getattr(item, member), 4)


def page():
    return "\n\n".join(text.strip() for text in entries()) + "\n"


if __name__ == "__main__":
    print(page(), end="")
