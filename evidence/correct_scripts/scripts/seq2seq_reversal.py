"""Teach an encoder-decoder to reverse strings, dividing the summed gradients by the token count before each step."""

import sys

import torch
from torch import Tensor, nn

PAD, BOS, VOCAB, DIM, MAX_LEN = 0, 1, 30, 32, 10


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM, padding_idx=PAD)
        self.position = nn.Embedding(MAX_LEN + 1, DIM)
        self.core = nn.Transformer(DIM, 4, 1, 1, dim_feedforward=64, batch_first=True)
        self.generator = nn.Linear(DIM, VOCAB)

    def forward(self, src: Tensor, tgt: Tensor) -> Tensor:
        x, y = (self.embed(ids) + self.position.weight[: ids.size(1)] for ids in (src, tgt))
        future = torch.ones(tgt.size(1), tgt.size(1), dtype=torch.bool).triu(1)
        pads = src == PAD
        return self.generator(self.core(x, y, tgt_mask=future, src_key_padding_mask=pads, memory_key_padding_mask=pads))


def make_batch(size: int) -> tuple[Tensor, Tensor]:
    sources = [torch.randint(2, VOCAB, (n,)) for n in torch.randint(3, MAX_LEN + 1, (size,)).tolist()]
    targets = [torch.cat([torch.tensor([BOS]), s.flip(0)]) for s in sources]
    return nn.utils.rnn.pad_sequence(sources, True), nn.utils.rnn.pad_sequence(targets, True)


def main() -> None:
    seed, steps = map(int, sys.argv[1:3])
    torch.manual_seed(seed)
    model = Translator()
    criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1, reduction="sum")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, betas=(0.9, 0.98), eps=1e-9)
    noam = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: DIM**-0.5 * min((s + 1) ** -0.5, (s + 1) / 20**1.5))

    for update in range(steps):
        tokens, running = 0, 0.0
        for src, tgt in (make_batch(6), make_batch(10)):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                logits = model(src, tgt[:, :-1])
            loss = criterion(logits.float().flatten(0, 1), tgt[:, 1:].flatten())
            loss.backward()
            tokens += int((tgt[:, 1:] != PAD).sum())
            running += loss.item()
        for p in model.parameters():
            p.grad.div_(tokens)
        optimizer.step()
        noam.step()
        model.zero_grad()
        print(f"update {update}: {running / tokens:.3f} per token")


if __name__ == "__main__":
    main()
