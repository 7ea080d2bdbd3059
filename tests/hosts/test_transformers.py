"""Hugging Face's models and containers in the hosts, on small models with random weights."""

import dataclasses

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, data
from tests.native import need

torch, transformers = need("torch"), need("transformers")
IDS = np.array([[1, 2, 3, 0], [4, 5, 0, 0], [6, 7, 8, 9], [3, 1, 0, 0]])


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=10, **sizes)).eval()


@pytest.mark.skipif(BACKEND == "torch", reason="Keras then walks containers with torch's registry")
def test_fit_takes_a_tokenizers_output_and_the_functional_api_a_models():
    keras, module = need("keras"), bert()
    batch = transformers.BatchEncoding({"input_ids": IDS, "attention_mask": (IDS > 0).astype(int)})
    tokens = {name: keras.Input((None,), dtype="int64", name=name) for name in batch}
    model = keras.Model(tokens, br.as_keras(module)(**tokens).pooler_output)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    before = model.predict(batch, verbose=0)
    model.fit(batch, data(4, 8), batch_size=2, verbose=0)
    after = model.predict(batch, verbose=0)
    assert not np.allclose(after, before)
    assert_trees_close(after, module(**br.to_torch(batch)).pooler_output)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras then walks containers with torch's registry")
def test_the_functional_api_takes_a_dataclass():
    keras, Pair = need("keras"), dataclasses.make_dataclass("Pair", ["twice", "half"])
    x = keras.Input((4,))
    pair = br.as_keras(br.wrap(lambda x: Pair(2 * x, x / 2), framework="torch"))(x)
    assert_trees_close(
        keras.Model(x, pair.twice - pair.half).predict(data(3, 4), verbose=0), 1.5 * data(3, 4)
    )


def test_a_cache_from_the_trial_on_ones_never_passes_for_this_calls():
    config = transformers.GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=2)
    module = transformers.GPT2LMHeadModel(config).eval()
    fn = br.as_jax(module)
    assert fn(fn.params, IDS).past_key_values.get_seq_length() == IDS.shape[1]
    found = []
    output = need("jax").jit(lambda params: found.append(y := fn(params, IDS)) or y.logits)(fn.params)
    assert_trees_close(output, module(torch.tensor(IDS)).logits)
    with pytest.raises(br.UnsupportedOperationError, match="DynamicCache"):
        found[0].past_key_values.get_seq_length()


def test_a_number_that_depends_on_the_values_is_refused():
    fn = br.as_jax(br.wrap(lambda x: {"y": x, "rows": len(x), "sum": x.sum().item()}, framework="torch"))
    assert fn({}, np.ones(3, "float32"))["rows"] == 3
    assert fn({}, np.full(3, 2, "float32"))["sum"] == 6
    with pytest.raises(Exception, match=r"y\['sum'\] is no array"):
        need("jax").jit(fn)({}, data(3))["y"].block_until_ready()
