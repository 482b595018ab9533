"""`make soak`: the hosts under mixed traffic, under overload and at the limits, on loopback."""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import conftest  # noqa: F401  It turns telemetry off.
from soak import limit_cases, limits, mixed, overload
from soak.traffic import make_calls
from support import tiny_models
from support.servers import HOSTS

POOL_SIZE = 2 * mixed.ROUND


def run_mixed(options):
    """This part times nothing, so the hosts run side by side and fill each other's pauses."""
    hosts = options.host or HOSTS
    per_host = math.ceil(options.requests / len(hosts))
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(mp_context=spawning) as pool:
        tiny_models.save("llama", folder)
        calls = make_calls(folder, min(POOL_SIZE, per_host))
        running = {host: pool.submit(mixed.soak, host, folder, calls, per_host) for host in hosts}
        for host, future in running.items():
            outcome = future.result()
            counts = ", ".join(f"{count} {name}" for name, count in sorted(outcome.counts.items()))
            print(f"{host}: {counts}; {len(outcome.faults)} faults; memory {outcome.growth:+.1%}")
            yield from outcome.faults[:5]
            if outcome.growth > mixed.MAX_GROWTH:
                yield f"{host}: memory grew by over {mixed.MAX_GROWTH:.0%}"


def run_overload(options):
    for host in options.host or HOSTS:
        outcome = overload.overload(host)
        print(
            f"{host}: peak {outcome.peak_rate:.1f} requests/s; at 10x that, {outcome.share:.0%} "
            f"of it answered, median refusal {outcome.median_refusal_seconds * 1000:.1f} ms, "
            f"slowest /ping {outcome.slowest_ping_seconds * 1000:.0f} ms"
        )
        if not outcome.meets_goals:
            yield f"{host}: under overload, the goals are 85%, 100 ms and 2 s"


def run_limits(options):
    suites = limit_cases.suites(options.seed)
    wanted = options.case or [name for suite in suites for name in suite.cases]
    for host in [host for host in options.host or HOSTS if host in limits.HOSTS]:
        ends_at = math.inf if options.case else time.monotonic() + options.seconds
        num_run = 0
        for suite in suites:
            names = [name for name in wanted if name in suite.cases]
            for report in limits.search(host, suite, names, ends_at):
                print(f"{host}: {report}")
                num_run += 1
                yield from (f"{host}: {report.name}: {miss}" for miss in report.misses)
        print(f"{host}: ran {num_run} of {len(wanted)} cases, with seed {options.seed}")


PARTS = {"mixed": run_mixed, "overload": run_overload, "limits": run_limits}


def parse_options():
    parser = argparse.ArgumentParser("make soak", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all if left out")
    parser.add_argument("--host", action="append", choices=HOSTS)
    parser.add_argument("--requests", type=int, default=100_000, help="mixed: over all hosts")
    parser.add_argument("--no-overload", action="store_true")
    parser.add_argument("--seconds", type=float, default=1800, help="limits: for each host")
    parser.add_argument("--seed", type=int, default=0, help="limits: the order of the pairs")
    parser.add_argument("--case", action="append", help="limits: run only this case")
    parser.add_argument("--list", action="store_true", help="limits: print the cases' names")
    options = parser.parse_args()

    names = [name for suite in limit_cases.suites(options.seed) for name in suite.cases]
    if options.list:
        print("\n".join(names))
        parser.exit()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if unknown := set(options.case or ()) - set(names):
        parser.error(f"there is no case {min(unknown)}; see --list")

    options.parts = options.parts or (["limits"] if options.case else list(PARTS))
    if options.no_overload:
        options.parts = [part for part in options.parts if part != "overload"]
    if not options.requests:
        options.parts = [part for part in options.parts if part != "mixed"]
    return options


def main():
    options = parse_options()
    del os.environ["OPTION_DTYPE"]
    sys.stdout.reconfigure(line_buffering=True)
    misses = [miss for part in options.parts for miss in PARTS[part](options)]
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
