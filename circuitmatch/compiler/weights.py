"""From layers of heads and neurons to tensors, in the layout of HookedTransformer."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from circuitmatch.compiler.circuit import Circuit, Dim, Form, Neuron
from circuitmatch.compiler.layout import Disguise, Layer
from circuitmatch.data.vocab import Vocab
from circuitmatch.models.importers.hooked import MODEL_TYPE
from circuitmatch.models.importers.stored import Weights

Matrix = Float[np.ndarray, "row column"]

_WRITERS = ("W_E", "W_pos", "W_O", "W_out")
_READERS = ("W_Q", "W_K", "W_V", "W_in", "W_U")


class Blueprint:
    """A model's size is known before any of its weights are made."""

    def __init__(self, circuit: Circuit, layers: list[Layer], vocab: Vocab, context: int) -> None:
        self._circuit, self._layers, self._vocab = circuit, layers, vocab
        heads = [head for layer in layers for head in layer.heads]
        writes = [write for layer in layers for write in layer.writes]
        read = [x for head in heads for x in (*head.pattern.queries, *head.pattern.keys)]
        read += [c.value for head in heads for c in head.channels]
        read += [write.form for write in writes] + circuit.logits
        dims = [dim for form in read for dim in form.dims]
        dims = [dim for dim in dims if dim.token is not None or dim.by_place is not None]
        dims += [c.dim for head in heads for c in head.channels] + [x.dim for x in writes]
        self.dims = {dim: k for k, dim in enumerate(dict.fromkeys(dims or [Dim("unused")]))}
        self._neurons = [
            list(
                dict.fromkeys(
                    x for w in layer.writes for x in w.form.terms if isinstance(x, Neuron)
                )
            )
            for layer in layers
        ]
        self.config: dict[str, Any] = {
            "model_type": MODEL_TYPE,
            "d_model": len(self.dims),
            "d_head": max([1, *(max(len(x.pattern.keys), len(x.channels)) for x in heads)]),
            "d_mlp": max([1, *map(len, self._neurons)]),
            "n_heads": max([1, *(len(layer.heads) for layer in layers)]),
            "n_layers": len(layers),
            "n_ctx": context,
            "d_vocab": max(vocab.ids) + 1,
            "d_vocab_out": len(circuit.logits),
            "act_fn": "relu",
            "normalization_type": None,
        }

    @property
    def parameters(self) -> int:
        x = self.config
        layer = 4 * x["n_heads"] * x["d_head"] + 2 * x["d_mlp"]
        return x["d_model"] * (x["n_layers"] * layer + x["n_ctx"] + 2 * x["d_vocab"])

    def reader(self, forms: list[Form], size: int) -> tuple[Matrix, Float[np.ndarray, "column"]]:
        """Return the weights and biases that give these forms, padded to `size` columns."""
        weights, bias = np.zeros((len(self.dims), size)), np.zeros(size)
        for column, form in enumerate(forms):
            bias[column] = form.constant
            for dim in form.dims:
                weights[self.dims[dim], column] = form.terms[dim]
        return weights, bias

    def basis(self, disguise: Disguise) -> Matrix:
        """Row `k` is the direction of dimension `k` in the model's residual stream."""
        if not disguise.rotate:
            return np.eye(len(self.dims))
        rng = np.random.default_rng([disguise.seed, 1])
        rotation = np.linalg.qr(rng.normal(size=(len(self.dims),) * 2))[0]
        # Large counts would otherwise drown the Booleans that they are mixed with.
        return rotation / np.sqrt([[dim.bound] for dim in self.dims])

    def weights(self, disguise: Disguise) -> Weights:
        arrays = self._embeddings()
        logits = self._circuit.logits
        arrays["unembed.W_U"], arrays["unembed.b_U"] = self.reader(logits, len(logits))
        for n, (layer, neurons) in enumerate(zip(self._layers, self._neurons, strict=True)):
            block = self._attention(layer) | self._mlp(layer, neurons)
            arrays |= {f"blocks.{n}.{key}": array for key, array in block.items()}
        if disguise.rotate:
            basis = self.basis(disguise)
            inverse = np.linalg.inv(basis)
            arrays |= {key: x @ basis for key, x in arrays.items() if key.endswith(_WRITERS)}
            arrays |= {key: inverse @ x for key, x in arrays.items() if key.endswith(_READERS)}
        if disguise.noise:
            _add_noise(arrays, disguise)
        return {key: torch.from_numpy(array.astype(np.float32)) for key, array in arrays.items()}

    def _embeddings(self) -> dict[str, np.ndarray]:
        tokens, places = (np.zeros((self.config[x], len(self.dims))) for x in ("d_vocab", "n_ctx"))
        for dim, column in self.dims.items():
            if dim.token is not None:
                tokens[self._vocab.ids[self._vocab.symbols[dim.token]], column] = 1
            elif dim.by_place is not None:
                places[:, column] = dim.by_place
        return {"embed.W_E": tokens, "pos_embed.W_pos": places}

    def _attention(self, layer: Layer) -> dict[str, np.ndarray]:
        heads, d_head, width = (self.config[x] for x in ("n_heads", "d_head", "d_model"))
        block = {f"attn.W_{x}": np.zeros((heads, width, d_head)) for x in "QKV"}
        block |= {f"attn.b_{x}": np.zeros((heads, d_head)) for x in "QKV"}
        block |= {"attn.W_O": np.zeros((heads, d_head, width)), "attn.b_O": np.zeros(width)}
        for h, head in enumerate(layer.heads):
            reads = {
                "Q": [query * math.sqrt(d_head) for query in head.pattern.queries],
                "K": list(head.pattern.keys),
                "V": [channel.value for channel in head.channels],
            }
            for x, forms in reads.items():
                block[f"attn.W_{x}"][h], block[f"attn.b_{x}"][h] = self.reader(forms, d_head)
            for row, channel in enumerate(head.channels):
                block["attn.W_O"][h, row, self.dims[channel.dim]] = channel.gain
        return block

    def _mlp(self, layer: Layer, neurons: list[Neuron]) -> dict[str, np.ndarray]:
        up, bias = self.reader([x.input for x in neurons], self.config["d_mlp"])
        down = np.zeros(up.shape[::-1])
        rows: dict[Dim | Neuron, int] = {x: k for k, x in enumerate(neurons)}
        for write in layer.writes:
            for neuron, weight in write.form.terms.items():
                down[rows[neuron], self.dims[write.dim]] = weight
        return {"mlp.W_in": up, "mlp.b_in": bias, "mlp.W_out": down, "mlp.b_out": np.zeros(len(up))}


def _add_noise(arrays: dict[str, np.ndarray], disguise: Disguise) -> None:
    rng, kinds = np.random.default_rng([disguise.seed, 2]), defaultdict(list)
    for key, array in arrays.items():
        kinds[key.rpartition(".")[2]].append(np.abs(array[array != 0]))
    for key, array in arrays.items():
        sizes = np.concatenate(kinds[key.rpartition(".")[2]])
        typical = np.median(sizes) if len(sizes) else 0
        arrays[key] = array + rng.normal(size=array.shape) * disguise.noise * typical
