"""A trained model keeps its logits and its text on paged attention, on the CPU."""

import copy

import pytest
import torch

from .test_transformers import check_logits, enable, imported


@pytest.fixture(scope="module")
def example():
    return imported("examples.transformers_generate")


@pytest.fixture(scope="module")
def pretrained(example):
    transformers, name = imported("transformers"), example.MODEL
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"needs {name}: {str(error).splitlines()[0]}")
    chats = [[{"role": "user", "content": question}] for question in example.QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    assert not batch["attention_mask"].all()
    return model, batch


@torch.no_grad()
def test_logits(pretrained):
    model, batch = pretrained
    ids, mask = batch["input_ids"], batch["attention_mask"]
    check_logits(model, ids, mask, [ids.shape[1] - 3, 1, 1, 1])


def test_text(pretrained):
    """These tokens lead by over 1 in float32. The next leads by two steps of a bfloat16 logit."""
    model, batch = pretrained
    stock, ours = (
        each.generate(**batch, max_new_tokens=7, do_sample=False)
        for each in (model, enable(copy.deepcopy(model)))
    )
    assert torch.equal(ours, stock)


def test_the_example(example, pretrained, capsys):
    example.main(["--tokens", "8", example.QUESTIONS[0]])
    assert "Paris" in capsys.readouterr().out
