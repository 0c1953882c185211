"""Made this folder's files with the released code:

    PYTHONPATH=tests/support python tests/released/make.py

They stand for what users have stored, so they are not made again when a test fails on them.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from released_code import Release

HERE = Path(__file__).parent
RUNS = {
    "dropouts": "--task tasks.py:Drift --clients 6 --rounds 4 --dropout 0.2 --member-dropout 0.4",
    "cohorts": "--task tasks.py:Drift --clients 8 --rounds 2 --set cohort_size=4"
    " --set field=compact --set range=2",
    "pruned": "--task tasks.py:Drift --clients 3 --rounds 3 --set weighting=samples"
    " --set server.optimizer=adam",
    "patience": "--task tasks.py:Drift --clients 3 --rounds 9 --set patience=1",
    "table": "--csv patients.csv --label outcome --clients 3 --rounds 2 --set table.hidden=4",
    "private": "--task tasks.py:private_task --clients 3 --rounds 2",
}


def write_table(path, rows, seed):
    random = np.random.default_rng(seed)
    lines = ["age,ward,seen,outcome"]
    for _ in range(rows):
        age, ward = random.integers(20, 90), random.choice(["east", "west", "north"])
        seen = f"2024-{random.integers(1, 13):02}-{random.integers(1, 29):02}"
        outcome = "ill" if age + 20 * (ward == "east") + random.normal(0, 5) > 60 else "well"
        lines.append(f"{age if random.random() > 0.05 else ''},{ward},{seen},{outcome}")
    path.write_text("\n".join(lines) + "\n")


def anonymous(member):
    member.uname = member.gname = ""
    return member


def main(work):
    release = Release(work / "code")
    shutil.copy(HERE / "tasks.py", work)
    write_table(work / "patients.csv", 200, seed=0)
    write_table(HERE / "new_patients.csv", 12, seed=1)
    facts = {}
    for name, options in RUNS.items():
        words = [work / each if each.startswith(("tasks.py", "patients")) else each
                 for each in options.split()]  # fmt: skip
        result = json.loads(release.cli("run", *words, "--out", work / name, "--json"))
        if name == "pruned":
            release.cli("prune", work / name)
        facts[name] = {key: result[key] for key in ("federation", "ending", "rounds")}
        facts[name]["model_digest"] = json.loads(release.cli("status", work / name, "--json"))[
            "model_digest"
        ]
        with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as packed:
            packed.add(work / name, name, filter=anonymous)
    rounds = facts["dropouts"]["rounds"]
    assert any(each["recovered_sums"] for each in rounds)
    assert any(len(each["groups"]) > 1 for each in rounds)
    (HERE / "facts.json").write_text(json.dumps(facts) + "\n")
    release.cli("export", work / "pruned", "--out", work / "archive.tar")
    shutil.copy(work / "archive.tar", HERE / "pruned.dppfl.tar")
    predictions = release.cli("predict", work / "table", HERE / "new_patients.csv")
    (HERE / "predictions.csv").write_text(predictions)
    [account] = work.glob("private.private/*/client-0/privacy-account.json")
    shutil.copy(account, HERE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="dppfl-released-") as folder:
        main(Path(folder))
