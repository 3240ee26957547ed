"""Checks that `generate` gives the greedy tokens of Python's transformers.

check.py PROGRAM [MODEL], after `cargo build --release -p generate` and `pip install torch transformers`
"""

import json
import subprocess
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 32
PROMPTS = [
    "Hello",
    "The capital of France is",
    "In a shocking finding, scientists discovered a herd of unicorns living in a remote valley.",
    "def fibonacci(n):",
    "Café owners in Zürich say",
    "One, two, three, four,",
    "Thank you for reading. Follow us on Twitter for more news.",
]


def main(program: str, name: str = "distilbert/distilgpt2") -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    expected: list[list[int]] = []
    for prompt in PROMPTS:
        batch = tokenizer(prompt, return_tensors="pt")
        text = model.generate(
            **batch, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        expected.append(text[0, batch.input_ids.shape[1] :].tolist())

    for devices in ["cpu:1", "cpu:2", "cpu:3"]:
        flags = ["--json", "--model", name, "--devices", devices, "--max-tokens", str(NEW_TOKENS)]
        lines = subprocess.check_output([program, *flags, *PROMPTS]).splitlines()
        for prompt, line, theirs in zip(PROMPTS, lines, expected, strict=True):
            if (ours := json.loads(line)["tokens"]) != theirs:
                sys.exit(f"on {devices}, {prompt!r} gives {ours} and not {theirs}")
        print(f"{devices}: all {sum(map(len, expected))} tokens are equal")


if __name__ == "__main__":
    main(*sys.argv[1:])
