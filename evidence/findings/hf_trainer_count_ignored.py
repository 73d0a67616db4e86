"""Under gradient accumulation, the Trainer never divides the loss of a classification head.

The head's forward takes **kwargs, so the Trainer hands it the number of labels in the step and leaves the
division to it. The head ignores that number and returns the mean over its own micro-batch.
"""

import sys
import tempfile

import torch
import transformers
from torch.nn.utils import parameters_to_vector

SMALL = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
CONFIGS = [
    transformers.BertConfig(**SMALL, intermediate_size=16, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    transformers.T5Config(**SMALL, d_ff=16, num_decoder_layers=1, dropout_rate=0.0, decoder_start_token_id=0),
    transformers.LlamaConfig(**SMALL, intermediate_size=16),
]
TOKENS = torch.tensor([[5, 6, 1], [7, 8, 1], [9, 10, 1], [11, 12, 1]])  # T5 needs its end token, 1
LABELS = torch.tensor([0, 0, 1, 0])


def run(config: transformers.PretrainedConfig, workaround: bool = False) -> float:
    """Return the gradient applied for four micro-batches of one row, over that of one batch of four."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    if workaround:
        model.accepts_loss_kwargs = False
    model(input_ids=TOKENS, labels=LABELS).loss.backward()
    true = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    before = parameters_to_vector(model.parameters())
    dataset = [{"input_ids": tokens, "labels": label} for tokens, label in zip(TOKENS, LABELS, strict=True)]
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=4,
            max_steps=1,
            max_grad_norm=0.0,
            optim="sgd",
            learning_rate=1.0,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return round((before.dist(parameters_to_vector(model.parameters())) / true).item(), 3)


for config in CONFIGS:
    observed = run(config)
    print(f"{config.model_type}: applied gradient over the true one {observed}, expected 1.0")
    if observed != 4.0:
        sys.exit("fault not shown: the gradient is not multiplied by the number of micro-batches")
    repaired = run(config, workaround=True)
    print(f"workaround (accepts_loss_kwargs = False): {repaired}")
    assert repaired == 1.0, "the workaround failed"
