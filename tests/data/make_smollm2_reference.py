"""Writes smollm2_reference.json: what transformers computes for SmolLM2-135M-Instruct in float32.

Needs torch and transformers, which Puna does not use, so run it in an environment of its own:

    python tests/data/make_smollm2_reference.py

The file was made with torch 2.13.0 and transformers 5.27.1, from the revision below.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
STEPS = 12
TOP = 5

TEXTS = [
    "The llama crossed the high plain before dawn.",
    "I'm sure they'll say it's Ana's, but we've DON'T-listed it.",
    "In 1987, 3.14159 and 1,000,000 were 42nd; call +56 9 5550 0123.",
    "a  1   22\t333 x²³ ½ ٣٤",
    "def area(r):\n    return 3.14 * r ** 2  # m^2\n\n\nprint(area(2))\n",
    '{"name": "puna", "ports": [11434, 8080], "ok": true}',
    "  two leading,    four inside, three trailing   ",
    "tabs\t\tand\r\nline ends\n\n\n \n",
    "¿Dónde está la vicuña? Über die Straße, déjà vu, cafe\u0301.",
    "高原の空気は薄い。羊驼在山上吃草。고원의 바람",
    "Ветер стих, и степь уснула. مرحبا بالعالم",
    "🦙 climbs 🏔️ with 👩‍👩‍👧 and 🇧🇴!",
    "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
    "before<|endoftext|> after <|not_a_token|> <|im_end",
    "https://example.com/a_b?x=1&y=%20#top ... --flag=on !!!",
]

CHATS = [
    [("user", "What is the capital of France? Tell me about it.")],
    [("system", "You answer like a pirate."), ("user", "Describe the sea.")],
    [("user", "Write a Python function that adds two numbers.")],
    [
        ("user", "My name is Inés and I keep 12 goats."),
        ("assistant", "Nice to meet you, Inés."),
        ("user", "How should I care for them in winter?"),
    ],
]


def greedy_steps(model, tokenizer, prompt_tokens):
    tokens = list(prompt_tokens)
    for _ in range(STEPS):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(TOP)
        ids, logprobs = best.indices.tolist(), best.values.tolist()
        top = [[tokenizer.decode([i]), round(p, 4)] for i, p in zip(ids, logprobs, strict=True)]
        yield {"token": top[0][0], "id": ids[0], "logprob": top[0][1], "top": top}
        tokens.append(ids[0])


def chat_reference(model, tokenizer, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt_tokens = tokenizer.encode(prompt, add_special_tokens=False)
    steps = list(greedy_steps(model, tokenizer, prompt_tokens))
    return {"messages": messages, "prompt_tokens": prompt_tokens, "steps": steps}


def one_to_a_line(entries):
    lines = (json.dumps(entry, ensure_ascii=False, separators=(",", ":")) for entry in entries)
    return "[\n" + ",\n".join(lines) + "\n]"


@torch.inference_mode()
def main():
    # This class runs tokenizer.json as it is written; AutoTokenizer may rebuild parts of it.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(REPO, revision=REVISION)
    model = AutoModelForCausalLM.from_pretrained(REPO, revision=REVISION, dtype=torch.float32)
    tokenized = [
        {"text": t, "tokens": tokenizer.encode(t, add_special_tokens=False)} for t in TEXTS
    ]
    chats = [chat_reference(model, tokenizer, turns) for turns in CHATS]
    Path(__file__).with_name("smollm2_reference.json").write_text(
        f'{{"tokenized":{one_to_a_line(tokenized)},\n"chats":{one_to_a_line(chats)}}}\n', "utf-8"
    )


if __name__ == "__main__":
    main()
