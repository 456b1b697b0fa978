"""Exports a model of the benchmark suite from PyTorch, with random weights and open sizes."""

import argparse
from pathlib import Path

from architectures import ARCHITECTURES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=ARCHITECTURES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--trace", action="store_true", help="use the older, tracing exporter")
    options = parser.parse_args()
    ARCHITECTURES[options.model].export(options.file, options.trace)


if __name__ == "__main__":
    main()
