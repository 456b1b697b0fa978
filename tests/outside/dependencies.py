"""Fails if the library's default features pull in a dependency of the command or the examples."""

import subprocess
import sys

# What the library needs for itself. `fastrand` comes with `tempfile`.
SHARED = {"fastrand", "serde", "serde_json", "tempfile", "tracing"}


def crates(package: str, *options: str) -> set[str]:
    command = ["cargo", "tree", "--locked", "--prefix=none", f"--package={package}", *options]
    tree = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0] for line in tree.splitlines() if line}


library = crates("stream-executor", "--edges=normal,build")
theirs = crates("stream-executor-cli", "--depth=1") | crates(
    "stream-executor-examples", "--depth=1"
)
leaked = (library & theirs) - SHARED - {"stream-executor"}
if leaked:
    sys.exit(f"the library pulls in {', '.join(sorted(leaked))}")
print(f"the library is {len(library)} crates, with none that only the command or the examples need")
