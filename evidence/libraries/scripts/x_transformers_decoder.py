"""An x-transformers decoder is trained in the loop of the library's example, in fp16 with a gradient scaler."""

import torch
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

torch.manual_seed(0)
layers = Decoder(dim=32, depth=2, heads=2, rotary_pos_emb=True, ff_glu=True, use_rmsnorm=True)
model = AutoregressiveWrapper(TransformerWrapper(num_tokens=64, max_seq_len=16, attn_layers=layers))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu")
for batches in torch.randint(64, (36, 2, 4, 17)):
    for tokens in batches:
        with torch.autocast("cpu", torch.float16):
            loss = model(tokens)
        scaler.scale(loss / len(batches)).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print("loss", loss.item(), "scale", scaler.get_scale())
