"""Time listing, cutting and drawing class folders of growing size. The files are empty, so none can have been read."""

import tempfile
import time
from pathlib import Path

from pretune.data.draw import draw_shots
from pretune.data.sources import load_dataset

CLASSES = 100


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        photos, table, made = Path(name, "photos"), Path(name, "labels.csv"), 0
        for files in (10_000, 100_000, 1_000_000):
            with table.open("a") as rows:
                for index in range(made, files):
                    label = f"class {index % CLASSES}"
                    (photos / label).mkdir(parents=True, exist_ok=True)
                    (photos / label / f"{index}.jpg").touch()
                    rows.write(f"{label}/{index}.jpg,{label}\n")
            made = files
            for data in (photos, table):
                start = time.perf_counter()
                draw_shots(load_dataset(str(data)), shots=16, val_shots=16, seed=1)
                print(f"{files:>9,} files as {data.name:<10} {time.perf_counter() - start:6.2f} s")


if __name__ == "__main__":
    main()
