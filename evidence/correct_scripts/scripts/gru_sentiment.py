"""Classify packed sentences with a bidirectional GRU in bf16, unfreezing the embedding after two steps."""

import random
import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence


class Classifier(nn.Module):
    def __init__(self, vectors):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(vectors, freeze=True, padding_idx=0)
        self.gru = nn.GRU(vectors.size(1), 20, bidirectional=True, batch_first=True)
        self.attention = nn.Linear(40, 1)
        self.fc = nn.Sequential(nn.Dropout(0.3), nn.Linear(40, 1))

    def forward(self, text, lengths):
        packed = pack_padded_sequence(self.embedding(text), lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        weights = self.attention(states).masked_fill(text.eq(0).unsqueeze(-1), float("-inf")).softmax(1)
        return self.fc((weights * states).sum(1)).squeeze(1)


def reviews(n):
    labels = [random.random() < 0.4 for _ in range(n)]
    texts = [torch.randint(1, 50, (random.randint(2, 11),)) + 30 * good for good in labels]
    return pad_sequence(texts, batch_first=True), [len(t) for t in texts], torch.tensor(labels).float()


seed, steps = map(int, sys.argv[1:3])
random.seed(seed)
torch.manual_seed(seed)
model = Classifier(torch.randn(80, 16))
optimizer = torch.optim.Adam(filter(lambda p: p.requires_grad, model.parameters()), lr=5e-3, amsgrad=True)
criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.5))

for step in range(steps):
    if step == 2:
        model.embedding.weight.requires_grad = True
        optimizer.add_param_group({"params": model.embedding.parameters(), "lr": 5e-4})
    text, lengths, labels = reviews(12)
    optimizer.zero_grad()
    with torch.autocast(device_type="cpu", dtype=torch.bfloat16):
        loss = criterion(model(text, lengths), labels)
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    optimizer.step()
    print(f"Step {step + 1:02}  Train Loss: {loss.item():.3f}")
