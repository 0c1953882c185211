"""The built package, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_demo_runs_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    links = [path.name for path in (ROOT / "dppfl").iterdir() if path.is_symlink()]
    for folder in ("dppfl", *links):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)

    def installed(*words):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    assert installed("-c", "import dppfl.bus as b; print(b.__file__)").stdout.startswith(str(site))
    demo = installed("-m", "dppfl", "run", ROOT / "examples/demo.toml", "--out", "demo", "--json")
    assert json.loads(demo.stdout)["accuracy"] > 0.9
    for shown in ("bundled sample", "dropped, left before", "committee recovery"):
        assert shown in demo.stderr
    installed("-m", "dppfl", "audit", "demo")
    installed("-m", "dppfl", "report", "demo")


def test_only_training_loads_torch():
    script = (
        "import sys, dppfl.api, dppfl.cli\n"
        "dppfl.cli.main(['--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
