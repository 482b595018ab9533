"""`make soak`: every host under mixed traffic and under overload, on loopback."""

import argparse
import os
import sys
import tempfile

import conftest  # noqa: F401  It turns telemetry off.
from soak.mixed import soak
from soak.overload import overload
from soak.traffic import calls
from support import tiny_models
from support.servers import HOSTS

del os.environ["OPTION_DTYPE"]

parser = argparse.ArgumentParser("make soak", description=__doc__)
parser.add_argument("--requests", type=int, default=7500, help="for each host; 0 for none")
parser.add_argument("--host", action="append", choices=HOSTS)
parser.add_argument("--no-overload", action="store_true")
options = parser.parse_args()
hosts, missed = options.host or HOSTS, []

with tempfile.TemporaryDirectory() as folder:
    tiny_models.save("llama", folder)
    traffic = calls(folder, options.requests)
    for host in hosts if traffic else ():
        outcome = soak(host, folder, traffic)
        warm = outcome.resident_bytes[len(outcome.resident_bytes) // 4 :]
        growth = max(warm) / warm[0] - 1
        counts = ", ".join(f"{count} {name}" for name, count in sorted(outcome.counts.items()))
        print(f"{host}: {counts}; {len(outcome.faults)} faults; memory {growth:+.1%}", flush=True)
        missed += outcome.faults[:5] + [f"{host}: memory grew by over 5%"] * (growth > 0.05)

for host in () if options.no_overload else hosts:
    peak, useful, refusal, ping = overload(host)
    print(
        f"{host}: peak {peak:.1f} requests/s; at 10x that, {useful / peak:.0%} of it answered, "
        f"median refusal {refusal * 1000:.1f} ms, slowest /ping {ping * 1000:.0f} ms",
        flush=True,
    )
    if useful < 0.85 * peak or refusal > 0.1 or ping > 2:
        missed.append(f"{host}: under overload, the goals are 85%, 100 ms and 2 s")

sys.exit("\n".join(missed) or None)
