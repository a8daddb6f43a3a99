"""Answers a left-padded batch of questions with a Hugging Face model on paged attention.

python -m examples.transformers_generate [--model NAME] [--kv-format fp8] [QUESTION ...]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flash_mla_rocm.integrations.transformers import enable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name the largest planet in our solar system."]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--kv-format", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--tokens", type=int, default=24, help="the longest answer")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    enable(model, options.kv_format)

    chats = [[{"role": "user", "content": question}] for question in options.questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(device)
    tokens = model.generate(**batch, max_new_tokens=options.tokens, do_sample=False)
    answers = tokenizer.batch_decode(
        tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True
    )
    for question, answer in zip(options.questions, answers, strict=True):
        print(f"{question}\n  {answer}")


if __name__ == "__main__":
    main()
