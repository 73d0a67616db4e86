"""A small network of Liger's layers is trained. Without a GPU, the real kernels run in Triton's interpreter."""
# ruff: noqa: E402

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" or not torch.version.cuda:  # an emulated GPU cannot run Triton either
    import triton_interpreter  # noqa: F401

from liger_kernel import transformers as liger
from liger_kernel.transformers.functional import liger_swiglu

TOKENS, WIDTH, WORDS = 4, 16, 32


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.first_norm, self.last_norm = liger.LigerRMSNorm(WIDTH), liger.LigerLayerNorm(WIDTH)
        self.query, self.key, self.gate = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head, self.side_head = nn.Linear(WIDTH, WORDS, bias=False), nn.Linear(WIDTH, WORDS)
        self.fused_loss, self.loss = liger.LigerFusedLinearCrossEntropyLoss(), liger.LigerCrossEntropyLoss()
        angles = torch.outer(torch.arange(TOKENS), torch.linspace(0.1, 1, WIDTH // 2)).repeat(1, 2)[None]
        self.cos, self.sin = angles.cos().to(DEVICE), angles.sin().to(DEVICE)

    def forward(self, tokens, targets):
        states = self.first_norm(self.embed(tokens))
        query, key = self.query(states)[None, None], self.key(states)[None, None]
        query, key = liger.liger_rotary_pos_emb(query, key, self.cos, self.sin)
        mixed = (query @ key.mT / 4).softmax(-1)[0, 0] @ states
        states = self.last_norm(states + liger_swiglu(self.gate(states), mixed))
        return self.fused_loss(self.head.weight, states, targets) + 0.5 * self.loss(self.side_head(states), targets)


torch.manual_seed(0)
model = Network().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(DEVICE, init_scale=256)
for _ in range(12):
    with torch.autocast(DEVICE, torch.float16):
        loss = model(*torch.randint(WORDS, (2, TOKENS), device=DEVICE))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
