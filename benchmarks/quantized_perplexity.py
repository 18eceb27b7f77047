"""The perplexity of a pretrained model in NF4, with the kernels of bitsandbytes and with devshim's.

    pip install transformers accelerate bitsandbytes
    python benchmarks/quantized_perplexity.py [model]

transformers downloads the model, which is distilgpt2 unless one is named.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import devshim

WINDOW, WINDOWS = 128, 4


def perplexity(model, windows, tokens_at_once):
    losses = []
    for ids in windows:
        past, logits = None, []
        for part in ids[None, :-1].split(tokens_at_once, 1):
            result = model(part, past_key_values=past, use_cache=True)
            past = result.past_key_values
            logits.append(result.logits[0])
        losses.append(torch.nn.functional.cross_entropy(torch.cat(logits).float(), ids[1:]))
    return torch.stack(losses).mean().exp().item()


@torch.no_grad()
def main():
    name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=settings, device_map="cpu").eval()
    text = " ".join(topics["execmodel"].split())
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=WINDOW * WINDOWS)["input_ids"]
    windows = torch.tensor(ids).split(WINDOW)
    own = perplexity(model, windows, WINDOW)
    print(f"bitsandbytes: {own:.4f}")
    devshim.patch(backend="cpu", quiet=True)
    # A few tokens take the fused kernel, and many the one that expands tiles.
    for tokens in (8, WINDOW):
        found = perplexity(model, windows, tokens)
        print(f"devshim, {tokens} tokens at once: {found:.4f} ({found / own - 1:+.4%}; the target is within 0.1%)")


if __name__ == "__main__":
    main()
