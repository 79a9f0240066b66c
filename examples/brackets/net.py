"""A model as anyone might write it, and the loop that trained it. It does not use circuitmatch.

`python net.py` writes the checkpoints and the two files of inputs again, beside this file.
"""

import random
from pathlib import Path

import torch
from torch import nn

TOKENS = ["(", ")", "<bos>"]


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(3, 32), nn.Embedding(129, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(32), enable_nested_tensor=False)
        self.head = nn.Linear(32, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.blocks(x, mask, is_causal=True))


def brackets(length: int) -> tuple[list[int], list[int]]:
    """Return the ids of some brackets, and for each token whether all are closed there."""
    ids, depths = [2], [0]
    for _ in range(length):
        closes = depths[-1] > 0 and random.random() < 0.6
        ids.append(int(closes))
        depths.append(depths[-1] + (-1 if closes else 1))
    return ids, [int(depth == 0) for depth in depths]


def main() -> None:
    folder = Path(__file__).parent
    random.seed(0)
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 1_600)
    for step in range(1, 1_601):
        ids, labels = torch.tensor([brackets(32) for _ in range(32)]).unbind(1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(ids).flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        schedule.step()
        if step in (25, 100, 400, 1_600):
            torch.save(net.state_dict(), folder / f"step{step}.pt")
    for name, size, low, high in (("inputs", 1_500, 12, 32), ("longer", 400, 65, 96)):
        rows = (brackets(random.randint(low, high))[0] for _ in range(size))
        lines = (" ".join(TOKENS[k] for k in row) + "\n" for row in rows)
        (folder / f"{name}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
