"""Fine-tune distilgpt2 with Tercet's AdamW beside PyTorch's, in float32 and in bfloat16.

pip install torch transformers
python examples/finetune_distilgpt2.py [--text FILE] [--device cuda]

The exit status is 1 if the float32 losses disagree. The model (about 350 MB) is downloaded on first use.
"""

from __future__ import annotations

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch

from tercet.optim.pytorch import AdamW

#: The most by which the float32 losses may differ at any step.
TOLERANCE = 1e-3
OPTIMIZERS = {"torch": torch.optim.AdamW, "Tercet": AdamW}

TEXT = """\
The keeper of the lock at Harrow Bend wrote down the level of the river every morning. She had a ruler nailed to the
wall, marked in whole hands, and for a year she wrote the same number, because the river never rose by half a hand in
a night. Yet in spring the water stood at her door. Her nephew, who mended clocks, asked to see the book. Each day, he
said, you compare the river with yesterday, and each day you round the difference away. So she kept a second column,
for the part that was too small to write in the first, and when it came to a whole hand she carried it over.
"""


class WideProducts(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Multiplies bfloat16 matrices on the CPU as a GPU does, in float32 with one rounding at the end.

    On processors without bfloat16 instructions, PyTorch's own product is many times slower.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.addmm, torch.nn.functional.linear) and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return function(*(x if x is None else x.float() for x in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


def losses(original: Any, dtype: torch.dtype, kind: Any, batches: torch.Tensor, lr: float) -> list[float]:
    # Without dropout, so that the runs differ in the optimizer alone.
    model = copy.deepcopy(original).to(batches.device, dtype).eval()
    optimizer = kind(model.parameters(), lr=lr)
    curve = []
    for batch in batches:
        optimizer.zero_grad()
        with WideProducts():
            logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def compare(model: Any, batches: torch.Tensor, lr: float, dtypes: list[str]) -> bool:
    """Print the curves, and say whether those in float32 agree."""
    curves = {
        f"{name} {dtype}": losses(model, getattr(torch, dtype), kind, batches, lr)
        for dtype in dtypes
        for name, kind in OPTIMIZERS.items()
    }
    print("step", *(f"{name:>16}" for name in curves))
    for step, row in enumerate(zip(*curves.values()), 1):
        print(f"{step:4}", *(f"{loss:16.5f}" for loss in row))
    if "float32" not in dtypes:
        return True
    gap = float((torch.tensor(curves["torch float32"]) - torch.tensor(curves["Tercet float32"])).abs().max())
    print(f"float32: the losses differ by at most {gap:.1e}; {TOLERANCE:.0e} is allowed")
    return gap <= TOLERANCE


def cut(tokens: list[int], steps: int, batch_size: int, length: int) -> torch.Tensor:
    """Consecutive windows that go round the text. Each has one more token, the last one's successor."""
    starts = length * torch.arange(steps * batch_size).reshape(steps, batch_size, 1)
    return torch.tensor(tokens)[(starts + torch.arange(length + 1)) % len(tokens)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn (default: a short built-in story)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (%(default)s)")
    parser.add_argument("--device", default="cpu", help="a PyTorch device (%(default)s)")
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sample (%(default)s)")
    parser.add_argument("--lr", type=float, default=2e-5)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch_size, arguments.length) < 1:
        parser.error("--steps, --batch-size and --length must be at least 1")
    try:
        text = TEXT if arguments.text is None else arguments.text.read_text(encoding="utf-8")
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
    except ImportError as error:
        parser.error(f"{error}; this example needs: pip install transformers")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    if len(tokens) < 2:
        parser.error(f"--text: got {len(tokens)} token(s), expected at least 2")
    if arguments.length > (most := getattr(model.config, "max_position_embeddings", arguments.length)):
        parser.error(f"--length: got {arguments.length}, expected at most {most} for this model")
    batches = cut(tokens, arguments.steps, arguments.batch_size, arguments.length).to(arguments.device)
    print(f"{arguments.model}: {model.num_parameters():,} parameters, {len(tokens):,} tokens of text")
    return 0 if compare(model, batches, arguments.lr, arguments.dtypes) else 1


if __name__ == "__main__":
    sys.exit(main())
