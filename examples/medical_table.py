"""Diagnose breast tumours from a table, with no training code.

    python examples/medical_table.py cancer
    dppfl run --csv cancer/patients.csv --label diagnosis --clients 5 --rounds 10 --out runs/cancer
    dppfl predict runs/cancer cancer/new_patients.csv

This script only writes the two files, and needs scikit-learn for its copy of the data: Breast
Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and O. L. Mangasarian.
"""

import argparse
from pathlib import Path

from sklearn.datasets import load_breast_cancer


def write_tables(folder: Path) -> None:
    data = load_breast_cancer(as_frame=True)
    table = data.data.assign(diagnosis=data.target_names[data.target])
    new = table.index % 5 == 0
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("patients.csv", table[~new]), ("new_patients.csv", table[new])):
        rows.to_csv(folder / name, index_label="patient id")
        print(f"Wrote {len(rows)} rows to {folder / name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the breast cancer data as CSV files.")
    parser.add_argument("folder", type=Path)
    write_tables(parser.parse_args().folder)
