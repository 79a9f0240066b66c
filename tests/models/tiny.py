"""Small random Hugging Face models, with weights large enough that every part matters."""

import numpy as np
import torch
from transformer_lens import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM

import circuitmatch as cm

VOCAB = cm.Vocab.parse("0 1 <bos> <sep> <eos> <pad>")
ARCHITECTURES = ("gpt2", "gpt_neox", "llama")


def tiny(kind="gpt2", **options):
    sizes = {"vocab_size": 6, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 40}
    own = {"initializer_range": 0.3, "bos_token_id": 2, "eos_token_id": 4}
    config = AutoConfig.for_model(kind, **sizes | own | options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval()
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.data.normal_(std=0.3)
            elif "norm" in name:
                weight.data += torch.linspace(-0.2, 0.4, len(weight))
    return model


def native(**options):
    sizes = {"d_model": 16, "d_head": 8, "n_heads": 2, "n_layers": 2, "n_ctx": 40, "d_vocab": 6}
    bridge = TransformerBridge.boot_native(TransformerBridgeConfig(**sizes, **options)).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in bridge.parameters():
        weight.data.normal_(std=0.4, generator=generator)
    return bridge


def strings(seed, lengths=(9, 3, 14, 9)):
    rng = np.random.default_rng(seed)
    return cm.Batch.from_symbols(VOCAB, [rng.integers(6, size=n) for n in lengths])


@torch.no_grad()
def plain_logits(hf, batch):
    """One unpadded pass a sequence."""
    rows = []
    for n in range(len(batch)):
        ids = torch.from_numpy(batch.row(n))[None]
        positions = torch.arange(ids.shape[1])[None] + int(batch.offsets[n])
        rows.append(hf(ids, position_ids=positions).logits[0])
    return torch.cat(rows)
