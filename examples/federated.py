"""Federated averaging with the `tercet` command: each client trains on its own split, and the models are averaged.

python examples/federated.py fashion-mnist
"""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path


def tercet(*arguments: object) -> str:
    """Run the command in a process of its own, as a client on another machine would, and give its output."""
    words = [str(argument) for argument in arguments]
    print("$ tercet", shlex.join(words), file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, "-m", "tercet", *words], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def federate(folder: Path, data: str, device: str, rounds: int, clients: int, epochs: int, seed: int) -> None:
    shared = ["--data", data, "--device", device, "--json"]
    # One seed throughout: it gives all clients the same first weights, and keeps each one's split from changing.
    training = [*shared, "--epochs", epochs, "--seed", seed, "--splits", clients]
    start: list[Path] = []
    for number in range(1, rounds + 1):
        models = [folder / f"round{number}-client{split}.npz" for split in range(clients)]
        scores = [json.loads(tercet("train", *start, out, *training, "--split", k)) for k, out in enumerate(models)]
        average = folder / f"round{number}.npz"
        tercet("average", *models, "-o", average)
        score, start = json.loads(tercet("evaluate", average, *shared)), [average]
        own = ", ".join(f"{client['acc']:.2%}" for client in scores)
        print(f"round {number}: test accuracy {score['acc']:.2%}, loss {score['loss']:.4f} (clients {own})", flush=True)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="mnist, fashion-mnist, a folder of IDX files, an .npz or a CSV file")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, opencl, opencl:1, numpy")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--clients", type=positive, default=2)
    parser.add_argument("--epochs", type=positive, default=1, help="of each client in each round")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the models in this folder")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
            federate(
                folder, options.data, options.device, options.rounds, options.clients, options.epochs, options.seed
            )
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
