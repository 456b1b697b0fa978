"""Runs suites of ONNX models through `stream-executor run` or the provider, and checks their outputs.

`nodes` has ONNX's own node tests. The other suites take their answers from ONNX Runtime.
"""

import argparse
import collections
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import control_flow
import geometry
import microsoft
import nodes
import old_opsets
import packed
import precision
from case import judge
from models import reseed

SUITES = {
    suite.__name__: suite
    for suite in (nodes, microsoft, old_opsets, control_flow, geometry, packed, precision)
}


def cases_of(suite):
    reseed()
    return suite.cases()


def passes(name, options):
    suite = SUITES[name]
    cases = [case for case in cases_of(suite) if options.only in case.name]
    if options.command == "provider":
        import provider

        judge_case = functools.partial(provider.judge, options.device)
        least_nodes = provider.MIN_NODES
    else:
        judge_case = functools.partial(judge, options.command, options.device)
        least_nodes = nodes.LEAST
    counts = collections.Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = pool.map(judge_case, cases)
        for case, verdict in zip(cases, verdicts, strict=True):
            counts[verdict.kind] += 1
            is_expected = verdict.kind == "refused" and suite is nodes and not options.only
            if verdict.reason and not is_expected:
                print(f"{case.name}: {verdict.kind}: {verdict.reason}", flush=True)
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "refused", "wrong"))
    print(f"{name}: {tally}", flush=True)
    least = least_nodes if suite is nodes and not options.only else max(len(cases), 1)
    return counts["wrong"] == 0 and counts["passed"] >= least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="the path of stream-executor, or `provider`")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    results = [passes(name, options) for name in options.suites or SUITES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
