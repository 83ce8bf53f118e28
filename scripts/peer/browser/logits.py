#!/usr/bin/env python3
"""Check the logits of warpweft's npm package, in headless Chromium, against those of fixtures or wide cases.

The limits are those of tests/oracle/check.py. A browser compiles shaders on one thread, so several run at once.
"""

import argparse
import json
import math
import os
import sys
from array import array
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import check
import chromium
from chromium import Browser, Report

# Each mode has the one of check.py whose limits hold, the options of `loadModel`, and a word that must be among the
# model's features. The first modes run first, in case the budget ends.
MODES: dict[str, tuple[str, Report, str]] = {
    "q4-int8": ("q4", {"quant": "q4"}, "int8"),
    "q8-int8": ("q8", {"quant": "q8"}, "int8"),
    "q8-f16": ("q8", {"quant": "q8", "without": ["int8"]}, "f16"),
    "q4-f16": ("q4", {"quant": "q4", "without": ["int8"]}, "f16"),
    "q8-decode": ("q8", {"quant": "q8", "chunk": 1}, "int8"),
    "q4-decode": ("q4", {"quant": "q4", "chunk": 1}, "int8"),
    "fast": ("fast", {}, ""),
    "exact": ("exact", {"precision": "exact"}, ""),
}
# Browsers that share a GPU cannot time it, so they are told that every feature is fast.
RATES = {"f32": 3e13, "f16": 6e13, "int8": 6e13, "matrices": 0}


def score(case: Path, mode: str, outcome: Report, logits_file: Path) -> tuple[bool, str]:
    limits, _, feature = MODES[mode]
    if "error" in outcome:
        return False, outcome["error"]
    logits = tuple(array("f", logits_file.read_bytes()))
    try:
        passed, figures = check.score(case, check.MODES[limits], outcome["shape"], logits)
    except check.Failure as failure:
        return False, str(failure)
    if feature not in " ".join(outcome["features"]):
        return False, f"{figures}, but without {feature}"
    return passed, figures


def check_all(browser: Browser, rows: list[Report]) -> bool:
    args = browser.args
    for number, case in enumerate(args.cases):
        (browser.work / f"case{number}").symlink_to(case.resolve())
    runs = [(mode, number, case) for mode in args.modes for number, case in enumerate(args.cases)]
    ids = [check.input_ids(case) for case in args.cases]
    jobs = [
        {"model": f"/work/case{number}/", "ids": ids[number], "options": MODES[mode][1] | {"rates": RATES}}
        for mode, number, _ in runs
    ]
    (browser.work / "jobs.json").write_text(json.dumps(jobs))

    def run_share(first: int) -> Report:
        return browser.run(f"share {first}", {"task": "logits", "first": first, "stride": args.browsers}, math.inf)

    with ThreadPoolExecutor(args.browsers) as threads:
        reports = list(threads.map(run_share, range(min(args.browsers, len(jobs)))))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        scores = []
        for index, (mode, _, case) in enumerate(runs):
            report = reports[index % args.browsers]
            outcome = report.get(f"job{index}", {"error": f"not run: {report.get('error')}"})
            scores.append(processes.submit(score, case, mode, outcome, browser.work / str(index)))
        for (mode, _, case), future in zip(runs, scores, strict=True):
            passed, figures = future.result()
            rows.append({"case": case.name, "mode": mode, "passed": passed, "figures": figures})
    for name in dict.fromkeys(case.name for case in args.cases):
        own = [row for row in rows if row["case"] == name]
        print(f"{name}:", *(f"{row['mode']} {'ok' if row['passed'] else 'FAIL'} [{row['figures']}]" for row in own))
    print(f"{sum(row['passed'] for row in rows)} of {len(rows)} checks pass")
    return all(row["passed"] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="+", type=Path, metavar="CASE", help="a checkpoint's folder, with expected.safetensors")
    add("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    add("--browsers", type=int, default=os.cpu_count(), help="how many run at once (default: one for each core)")
    return chromium.main(parser, check_all)


if __name__ == "__main__":
    sys.exit(main())
