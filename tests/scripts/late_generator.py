"""Steps its generator once for five steps of the critic, and if wrong never clears its gradient."""

import torch
from common import WRONG, batches, loss_of, network

generator, critic = torch.nn.Linear(9, 9), network()
first, second = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
for number, (x, y) in enumerate(batches(), 1):
    with torch.no_grad():
        fake = generator(x)
    first.zero_grad()
    loss_of(critic, (fake, y)).backward()
    first.step()
    if number % 5 == 0:
        if not WRONG:
            second.zero_grad()
        (-loss_of(critic, (generator(x), y))).backward()  # here
        second.step()
