"""The tokenizer, language model, text and Trainer settings that the scripts for text libraries share."""

import random

import tokenizers
import transformers

WORDS = [f"w{number}" for number in range(60)]
VOCABULARY = {token: index for index, token in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
TRAINING = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": True,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_grad_norm": 1.0,
    "learning_rate": 1e-3,
    "max_steps": 30,
    "logging_steps": 10,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def sentence():
    return " ".join(random.choices(WORDS, k=random.randint(3, 12))) + " "


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def saved_llama():
    """Save a new language model and its tokenizer, and return the folder, which stands in for a name on the Hub."""
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    return "llama"


def saved_bert():
    """The same for an encoder, with BERT's dropout."""
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    transformers.BertModel(config).save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    return "bert"
