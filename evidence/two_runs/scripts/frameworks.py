"""The training of loop.py, under DeepSpeed, Accelerate, Fabric, Lightning's Trainer or Hugging Face's."""

import os
import sys

import torch
from task import (
    DTYPES,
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

parser.add_argument("framework", choices=["deepspeed", "accelerate", "fabric", "lightning", "trainer"])
parser.add_argument("--stage", type=int, default=2)
args = parser.parse_args()
data, network = dataset(args), build_model(args)
optimizer = build_optimizer(args, network.parameters())
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
batches = [batch for step in range(40) for batch in micro_batches(args, rows_of_step(args, data, step))]
is_half = args.precision == "bf16"


def with_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would be compiled, and gloo will do
    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": args.batch // RANKS // args.accumulate,
        "gradient_accumulation_steps": args.accumulate,
        "gradient_clipping": args.clip,
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": is_half},
    }
    engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    for inputs, targets in batches:
        engine.backward(cross_entropy(args, engine(inputs.to(DTYPES[args.precision])), targets))
        engine.step()


def with_accelerate():
    from accelerate import Accelerator

    precision = "bf16" if is_half else "no"
    accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=args.accumulate)
    model, prepared = accelerator.prepare(network, optimizer)
    for inputs, targets in batches:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(args, model(inputs), targets))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), args.clip)
            prepared.step()
            prepared.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()


def with_fabric():
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=RANKS, precision="bf16-mixed" if is_half else "32")
    fabric.launch()
    model, prepared = fabric.setup(network, optimizer)
    for index, (inputs, targets) in enumerate(batches, 1):
        fabric.backward(cross_entropy(args, model(inputs), targets) / args.accumulate)
        if index % args.accumulate == 0:
            fabric.clip_gradients(model, prepared, max_norm=args.clip)
            prepared.step()
            prepared.zero_grad()
            scheduler.step()


def with_lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network

        def training_step(self, batch, _):
            return cross_entropy(args, self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        precision="bf16-mixed" if is_half else "32",
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=args.clip,
        use_distributed_sampler=False,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(Classifier(), torch.utils.data.DataLoader(batches, batch_size=None))


def with_trainer():
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return [{"inputs": inputs, "labels": targets} for inputs, targets in batches]

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return cross_entropy(args, model(inputs["inputs"]), inputs["labels"])

    arguments = transformers.TrainingArguments(
        "trainer_output",
        use_cpu=True,
        bf16=is_half,
        gradient_accumulation_steps=args.accumulate,
        max_grad_norm=args.clip,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    Trainer(network, arguments, train_dataset=data, optimizers=(optimizer, scheduler)).train()


globals()[f"with_{args.framework}"]()
