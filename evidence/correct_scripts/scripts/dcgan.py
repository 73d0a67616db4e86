"""Train a DCGAN in fp16 with one gradient scaler shared by the discriminator and the generator."""

import sys

import torch
import torch.nn as nn
import torch.optim as optim

seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
nz, ngf, ndf, b_size = 16, 8, 8, 8


def weights_init(m):
    if isinstance(m, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(m.weight.data, 0.0, 0.02)


netG = nn.Sequential(
    nn.ConvTranspose2d(nz, ngf * 2, 4, 1, 0, bias=False),
    nn.BatchNorm2d(ngf * 2),
    nn.ReLU(True),
    nn.ConvTranspose2d(ngf * 2, ngf, 4, 2, 1, bias=False),
    nn.BatchNorm2d(ngf),
    nn.ReLU(True),
    nn.ConvTranspose2d(ngf, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
).apply(weights_init)
netD = nn.Sequential(
    nn.Conv2d(1, ndf, 4, 2, 1, bias=False),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(ndf, ndf * 2, 4, 2, 1, bias=False),
    nn.BatchNorm2d(ndf * 2),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(ndf * 2, 1, 4, 1, 0, bias=False),
    nn.Flatten(0),
).apply(weights_init)

criterion = nn.BCEWithLogitsLoss()
optimizerD = optim.Adam(netD.parameters(), lr=2e-4, betas=(0.5, 0.999))
optimizerG = optim.Adam(netG.parameters(), lr=2e-4, betas=(0.5, 0.999))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**13)
label = torch.empty(b_size)

for i in range(steps):
    real = nn.functional.interpolate(torch.randn(b_size, 1, 4, 4), size=16, mode="bilinear").tanh()

    netD.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        errD_real = criterion(netD(real), label.fill_(0.9))
    scaler.scale(errD_real).backward()
    with torch.autocast("cpu", dtype=torch.float16):
        fake = netG(torch.randn(b_size, nz, 1, 1))
        errD_fake = criterion(netD(fake.detach()), label.fill_(0.0))
    scaler.scale(errD_fake).backward()
    scaler.step(optimizerD)

    netG.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        errG = criterion(netD(fake), label.fill_(1.0))
    scaler.scale(errG).backward()
    scaler.step(optimizerG)
    scaler.update()
    print(f"[{i}/{steps}] Loss_D: {(errD_real + errD_fake).item():.4f} Loss_G: {errG.item():.4f}")
