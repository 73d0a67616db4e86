"""Train a word-level LSTM in fp32 with tied weights, carrying its state across truncated windows."""

import math
import sys

import torch
import torch.nn as nn


class RNNModel(nn.Module):
    def __init__(self, ntoken, nhid):
        super().__init__()
        self.drop = nn.Dropout(0.2)
        self.encoder = nn.Embedding(ntoken, nhid)
        self.rnn = nn.LSTM(nhid, nhid, num_layers=2, dropout=0.2)
        self.decoder = nn.Linear(nhid, ntoken)
        self.decoder.weight = self.encoder.weight
        self.encoder.weight.data.uniform_(-0.1, 0.1)

    def forward(self, words, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(words)), hidden)
        return self.decoder(self.drop(output)).log_softmax(-1), hidden


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
ntokens, bptt, batch_size = 60, 12, 6
corpus = (torch.rand(68 * batch_size) ** 2 * ntokens).long().view(batch_size, -1).t().contiguous()
model = RNNModel(ntokens, 32)
criterion = nn.NLLLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=5.0)

position, hidden = 0, None
for batch in range(steps):
    if position >= len(corpus) - 1:
        position, hidden = 0, None
    seq_len = min(bptt, len(corpus) - 1 - position)
    words, targets = corpus[position : position + seq_len], corpus[position + 1 : position + 1 + seq_len]
    position += seq_len

    model.zero_grad()
    output, hidden = model(words, hidden)
    hidden = tuple(h.detach() for h in hidden)
    loss = criterion(output.view(-1, ntokens), targets.reshape(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    print(f"| batch {batch:3d} | loss {loss.item():5.2f} | ppl {math.exp(loss.item()):8.2f}")
