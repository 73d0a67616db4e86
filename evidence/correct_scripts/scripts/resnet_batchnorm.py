"""Train a small ResNet with BatchNorm in bf16 and channels-last, fed by DataLoader workers that augment."""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.utils.data as data


class Blobs(data.Dataset):
    def __init__(self, n):
        self.labels = torch.randint(10, (n,))
        self.images = torch.randn(10, 3, 1, 1)[self.labels] + torch.randn(n, 3, 12, 12)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return self.images[i].flip(-1) if torch.rand(()) < 0.5 else self.images[i], self.labels[i]


def conv_bn(cin, cout, k=3, stride=1):
    return nn.Sequential(nn.Conv2d(cin, cout, k, stride, k // 2, bias=False), nn.BatchNorm2d(cout))


class BasicBlock(nn.Module):
    def __init__(self, cin, cout, stride=1):
        super().__init__()
        self.body = nn.Sequential(conv_bn(cin, cout, 3, stride), nn.ReLU(inplace=True), conv_bn(cout, cout))
        self.shortcut = nn.Identity() if stride == 1 else conv_bn(cin, cout, 1, stride)

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


if __name__ == "__main__":
    seed, steps = map(int, sys.argv[1:3])
    torch.manual_seed(seed)
    features = [conv_bn(3, 8), nn.ReLU(), nn.MaxPool2d(2), BasicBlock(8, 8), BasicBlock(8, 16, 2)]
    net = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    net.to(memory_format=torch.channels_last)
    loader = data.DataLoader(Blobs(88), batch_size=16, shuffle=True, num_workers=2, persistent_workers=True)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps)
    done = 0
    while done < steps:
        for inputs, targets in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                outputs = net(inputs.to(memory_format=torch.channels_last))
                loss = F.cross_entropy(outputs, targets)
            loss.backward()
            optimizer.step()
            scheduler.step()
            done += 1
            print(f"Loss: {loss.item():.3f} | Acc: {outputs.argmax(1).eq(targets).float().mean():.0%}")
            if done == steps:
                break
