"""The devices of this machine, and why one does not work."""

import json
import subprocess
import sys
from dataclasses import dataclass

from . import _native, errors

#: What makes Python run our command. `-P` keeps a module in the working directory from standing in.
AS_COMMAND = ("-P", "-m", "stream_executor")


@dataclass(frozen=True)
class Device:
    #: What `load` takes, such as `rocm:0`.
    name: str
    product: str
    #: What code is compiled for, such as `gfx1100`.
    target: str
    memory_bytes: int
    #: Why it cannot be used, and the fix.
    problem: str | None


def devices() -> list[Device]:
    """The devices of each platform that works here. `doctor` says why another does not."""
    return [Device(**fields) for fields in _native.devices()]


@dataclass(frozen=True)
class Finding:
    code: str
    #: `error`, `warning` or `info`.
    severity: str
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.severity}[{self.code}]: {self.message}\n  fix: {self.fix}"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    findings: list[Finding]
    checked: list[str]

    @property
    def is_healthy(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def __repr__(self) -> str:
        lines = [str(finding) for finding in self.findings]
        if all(finding.severity == "info" for finding in self.findings):
            lines.append("Found nothing wrong.")
        return "\n".join(lines)


def doctor() -> Diagnosis:
    """Says why a GPU does not work, and how to fix it.

    It runs the command `doctor` in another process, since a broken driver may crash or hang.
    """
    command = [sys.executable, *AS_COMMAND, "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise errors.HostError(f"`doctor` ended with status {done.returncode}: {done.stderr}")
    report = json.loads(done.stdout)
    if "error" in report:
        raise errors._from_code(report["error"]["code"], report["error"]["message"])
    return Diagnosis([Finding(**fields) for fields in report["findings"]], report["checked"])
