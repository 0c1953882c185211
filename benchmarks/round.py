"""Time a secure round beside Flower's SecAgg+, and print the table of docs/performance.md.

Flower is installed in an environment of its own, since its pins conflict with ours.
"""

import argparse
import json
import subprocess
import sys
import venv
from pathlib import Path

from experiment import PAPER, print_header

HERE = Path(__file__).parent
FLOWER = "flwr==1.42.0"
SIZES = [(20, 100_000), (20, 1_000_000), (100, 100_000), (100, 1_000_000)]
# A name, our settings, and the share of Flower's clients that drop out.
VARIANTS = {
    "default": ({}, 0.0),
    "proofs": ({"proofs": "always"}, 0.0),
    "61-bit": ({"field": "standard"}, 0.0),
    "paper": (PAPER, 0.0),
    "3-of-5": ({"members": 5, "threshold": 3}, 0.0),
    "10% dropout": ({"dropout": 0.1}, 0.1),
}


def flower_python(folder: Path) -> Path:
    python = folder / "bin/python"
    if not (folder / "bin/flwr").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", FLOWER], check=True)
    return python


def measure(python: Path | str, script: str, **options: object) -> dict[str, float]:
    words = [f"--{name}={value}" for name, value in options.items()]
    printed = subprocess.run([python, HERE / script, *words], check=True, stdout=subprocess.PIPE)
    return json.loads(printed.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower-venv", type=Path, default=HERE.parent / "build/flower")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--size", type=int, nargs=2, metavar=("CLIENTS", "PARAMETERS"))
    options = parser.parse_args()
    peer = flower_python(options.flower_venv)

    print_header(
        "Clients x parameters",
        *("Settings", "Flower, s", "dppfl, s", "Faster", "Less CPU time", "Bytes a parameter"),
    )
    for clients, parameters in [options.size] if options.size else SIZES:
        size, flower = {"clients": clients, "parameters": parameters}, {}
        for variant in options.variants:
            settings, dropout = VARIANTS[variant]
            if dropout not in flower:
                flower[dropout] = measure(peer, "round_flower.py", **size, dropout=dropout)
            theirs = flower[dropout]
            ours = measure(sys.executable, "round_dppfl.py", **size, settings=json.dumps(settings))
            print(
                f"| {clients} x {parameters:,} | {variant} | {theirs['wall_s']:.2f}"
                f" | {ours['wall_s']:.3f} | {theirs['wall_s'] / ours['wall_s']:.1f}x"
                f" | {theirs['cpu_s'] / ours['cpu_s']:.1f}x"
                f" | {ours['sent_bytes_per_parameter']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
