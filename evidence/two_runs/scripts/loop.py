"""A plain training loop, with DDP or FSDP on several ranks. Its options vary it, and `--mistake` seeds a difference."""

import math
from contextlib import nullcontext

import torch
import torch.distributed as dist
from task import (
    DTYPES,
    RANK,
    RANKS,
    build_model,
    build_optimizer,
    cross_entropy,
    dataset,
    micro_batches,
    parser,
    rows_of_step,
    warm_up,
)
from torch.distributed import fsdp

MISTAKES = ["undivided", "summed_ranks", "mean_of_means", "same_rows", "late_data", "padding_counts", "eval_mode"]
MISTAKES += ["fast_schedule", "early_schedule", "halved_layer", "late_term", "clamped", "frozen_bias", "no_correction"]
parser.add_argument("--mistake", choices=MISTAKES)
parser.add_argument("--wrap", default="ddp", choices=["ddp", "by_hand", "fsdp1", "fsdp2"])
parser.add_argument("--half-weights", action="store_true")
parser.add_argument("--compile", metavar="BACKEND")
parser.add_argument("--divide-gradients", action="store_true", help="divide the gradients in place of the loss")
parser.add_argument("--own-adam", action="store_true", help="use an AdamW that is written here")
parser.add_argument("--scale", type=float, default=256)
parser.add_argument("--save-at", type=int, metavar="STEP")
parser.add_argument("--resume", metavar="FILE")
parser.add_argument("--forget", choices=["head", "moments", "scheduler", "scaler", "random", "step", "epoch"])
args = parser.parse_args()

dtype, data, network = DTYPES[args.precision], dataset(args), build_model(args)
network.train(args.mistake != "eval_mode")
if args.mistake == "frozen_bias":
    list(network.parameters())[-1].requires_grad_(False)
if args.half_weights:
    network.to(dtype)
saved = torch.load(args.resume) if args.resume else {}
if saved:
    weights = list(saved["model"].items())
    network.load_state_dict(dict(weights[:-1] if args.forget == "head" else weights), strict=False)

model = network
is_sharded = args.wrap.startswith("fsdp")
if RANKS > 1:
    dist.init_process_group("gloo")
    if args.wrap == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(network)
    elif args.wrap == "fsdp1":
        policy = fsdp.MixedPrecision(dtype)
        model = fsdp.FullyShardedDataParallel(network, device_id=torch.device("cpu"), mixed_precision=policy)
    elif args.wrap == "fsdp2":
        mesh = dist.init_device_mesh("cpu", (RANKS,))
        model = fsdp.fully_shard(network, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype))
forward = torch.compile(model, backend=args.compile) if args.compile else model
weights = [weight for weight in model.parameters() if weight.requires_grad]
if args.optimizer == "muon":
    weights = [weight for weight in weights if weight.dim() == 2]
    for weight in model.parameters():
        weight.requires_grad_(weight.dim() == 2)
optimizer = build_optimizer(args, weights)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
scaler = torch.amp.GradScaler("cpu", args.scale, growth_interval=3, enabled=args.precision == "fp16")
parts = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
for name, part in parts.items():
    if saved and args.forget != name:
        part.load_state_dict(saved[name])
if args.forget == "moments":
    optimizer.state.clear()
if saved and args.forget != "random":
    torch.set_rng_state(saved["random"])
if args.mistake == "early_schedule":
    scheduler.step()


class OwnAdam(torch.optim.Optimizer):
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * weight.grad
            state["square"] = 0.999 * state.get("square", 0) + 0.001 * weight.grad**2
            first, second = (1 if args.mistake == "no_correction" else 1 - b ** state["step"] for b in (0.9, 0.999))
            direction = state["mean"] / first / (state["square"].sqrt() / math.sqrt(second) + 1e-8)
            weight.data.mul_(1 - group["lr"] * args.decay).sub_(group["lr"] * direction)


if args.own_adam:
    optimizer = OwnAdam(weights, {"lr": args.lr})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)


def position_in_data(step):
    steps_in_epoch = len(data) // args.batch
    if args.forget == "step":
        return step - saved["step"]
    if args.forget == "epoch":  # the sampler is not told the epoch, which shows only once the next one begins
        return step if step < (saved["step"] // steps_in_epoch + 1) * steps_in_epoch else step % steps_in_epoch
    return step + (args.mistake == "late_data" and step >= 2)


def loss_of(inputs, targets, all_targets, step):
    if args.mistake == "padding_counts":
        targets = targets.clamp(min=0)
    if args.half_weights and inputs.is_floating_point():
        inputs = inputs.to(dtype)
    is_autocast = dtype != torch.float32 and not (is_sharded or args.half_weights)
    with torch.autocast("cpu", dtype) if is_autocast else nullcontext():
        logits = forward(inputs)
    if args.mistake == "mean_of_means":
        return cross_entropy(args, logits, targets) / args.accumulate
    if args.mistake == "undivided":
        return cross_entropy(args, logits, targets)
    loss = cross_entropy(args, logits, targets, "sum") * RANKS
    if args.mistake == "late_term" and step >= 2:
        loss = loss + logits.float().square().sum()
    return loss if args.divide_gradients else loss / all_targets


def edit_gradients(all_targets):
    for weight in weights:
        if args.wrap == "by_hand":
            dist.all_reduce(weight.grad)
            weight.grad /= 1 if args.mistake == "summed_ranks" else RANKS
        if args.divide_gradients:
            weight.grad /= all_targets


if args.mistake == "halved_layer":
    weights[0].register_hook(lambda gradient: gradient / 2)
for step in range(saved.get("step", 0), 100):
    rows = rows_of_step(args, data, position_in_data(step))
    all_targets = sum(targets.numel() for _, targets in rows)
    for inputs, targets in micro_batches(args, rows, 0 if args.mistake == "same_rows" else RANK):
        scaler.scale(loss_of(inputs, targets, all_targets, step)).backward()
    scaler.unscale_(optimizer)
    edit_gradients(all_targets)
    if args.clip and args.wrap == "fsdp1":
        model.clip_grad_norm_(args.clip)
    elif args.clip:
        torch.nn.utils.clip_grad_norm_(weights, args.clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    for _ in range(args.accumulate if args.mistake == "fast_schedule" else 1):
        scheduler.step()
    if args.mistake == "clamped":
        weights[0].data.clamp_(-0.1, 0.1)
    if step + 1 == args.save_at and RANK == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(
            state | {"model": network.state_dict(), "random": torch.get_rng_state(), "step": step + 1}, "saved.pt"
        )
