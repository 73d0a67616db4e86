"""TorchRL's Trainer runs PPO on its own pendulum, with the batches in TensorDicts."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import CatTensors, PendulumEnv, TransformedEnv, UnsqueezeTransform
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers import BatchSubSampler, Trainer

torch.manual_seed(0)
env = TransformedEnv(PendulumEnv(seed=0), UnsqueezeTransform(-1, in_keys=["th", "thdot"], out_keys=["angle", "speed"]))
env.append_transform(CatTensors(["angle", "speed"], "observation"))
network = nn.Sequential(MLP(2, 2, num_cells=[32]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
    return_log_prob=True,
)
critic = ValueOperator(MLP(2, 1, num_cells=[32]), in_keys=["observation"])
loss = ClipPPOLoss(actor, critic)
trainer = Trainer(
    collector=Collector(env, actor, frames_per_batch=64, total_frames=256),
    total_frames=256,
    frame_skip=1,
    optim_steps_per_batch=8,
    loss_module=loss,
    optimizer=torch.optim.Adam(loss.parameters(), lr=3e-4),
    clip_norm=1.0,
    progress_bar=False,
)
trainer.register_op("batch_process", torch.no_grad()(GAE(gamma=0.99, lmbda=0.95, value_network=critic)))
BatchSubSampler(batch_size=32, sub_traj_len=1).register(trainer)
trainer.train()
