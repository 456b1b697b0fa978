"""Writes the small models of all suites into a folder, for the fuzzer to start from."""

import argparse
from pathlib import Path

from run import SUITES, cases_of

MAX_BYTES = 8192

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)
for name, suite in SUITES.items():
    for number, case in enumerate(cases_of(suite)):
        if case.model.ByteSize() <= MAX_BYTES:
            (folder / f"{name}-{number}").write_bytes(case.model.SerializeToString())
