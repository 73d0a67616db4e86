"""Fine-tunes a small pretrained model for a few steps, in the ordinary way, so that it can be profiled.

    halfcheck profile --steps 2 --no-provoke evidence/profiles/pretrained.py distilgpt2 bf16

The precision is that of autocast, with a GradScaler in fp16. With --half-weights the weights are stored in it instead.
"""

import argparse

import torch
import transformers as hf

MODELS = {
    "distilgpt2": (hf.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "smollm2": (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilbert": (hf.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased"),
    "t5": (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "flan-t5": (hf.AutoModelForSeq2SeqLM, "google/flan-t5-small"),
    "dinov2": (hf.AutoModelForImageClassification, "facebook/dinov2-small"),
    "whisper": (hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
}
TEXTS = [
    "The ferry left the harbour an hour late, because the fog had not lifted. Most of the passengers stayed inside "
    "and drank coffee, while the crew checked the ropes.",
    "Bread needs only flour, water, salt and time. If the kitchen is cold, the dough rises slowly, and many bakers "
    "say that the loaf tastes better for the long wait.",
    "The council voted on Tuesday to repair the old bridge rather than replace it. Work will begin in the spring, "
    "and the road will be closed for about six months.",
]


def batch(model, step):
    """Returns one sentence pair, two smooth images, or a gliding tone with a sentence as its transcript."""
    name, text = MODELS[model][1], TEXTS[step % len(TEXTS)]
    if model == "dinov2":
        coarse = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(step))
        images = torch.nn.functional.interpolate(coarse, size=112, mode="bicubic")
        return {"pixel_values": images, "labels": torch.tensor([0, 1])}
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt").input_ids
    if model == "whisper":
        time = torch.arange(5 * 16000) / 16000
        sound = sum(torch.sin(k * (800 + 100 * step + 60 * time) * time) / k for k in range(1, 9))
        sound = 0.1 * sound * torch.sin(9 * time) ** 2
        extract = hf.AutoFeatureExtractor.from_pretrained(name)
        return {**extract(sound.numpy(), sampling_rate=16000, return_tensors="pt"), "labels": ids[:, 1:]}
    if model == "distilbert":
        hidden = torch.arange(ids.shape[1]) % 6 == 3
        return {"input_ids": ids.masked_fill(hidden, tokenizer.mask_token_id), "labels": ids.masked_fill(~hidden, -100)}
    if "t5" in model:
        first, second = (tokenizer(part, return_tensors="pt").input_ids for part in text.split(". "))
        return {"input_ids": first, "labels": second}
    return {"input_ids": ids, "labels": ids}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("precision", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--half-weights", action="store_true")
    args = parser.parse_args()
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.precision]
    autocast = dtype != torch.float32 and not args.half_weights

    torch.manual_seed(0)
    kind, name = MODELS[args.model]
    model = kind.from_pretrained(name, dtype=torch.float32).train()
    if args.half_weights:
        model.to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=autocast and dtype == torch.float16)
    for step in range(6):
        inputs = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in batch(args.model, step).items()}
        with torch.autocast("cpu", dtype=dtype, enabled=autocast):
            loss = model(**inputs).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
