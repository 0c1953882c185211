import os
import sys

# `python -m` looks in the working folder first, where a task may be named random.py or torch.py.
if sys.path[0] == os.getcwd():  # noqa: PTH109
    sys.path.append(sys.path.pop(0))

from dppfl.cli import main

main(prog_name="dppfl")
