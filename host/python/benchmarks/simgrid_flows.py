"""Runs a CSV of flows on a cubic torus in SimGrid: simgrid_flows.py FILE SIDE BYTES_PER_SECOND."""

import csv
import importlib
import json
import sys
import time
from pathlib import Path


def main() -> None:
    simgrid = importlib.import_module("simgrid")
    table, side, bandwidth = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    # These turn off its TCP effects, which leaves plain max-min sharing.
    plain = {"model": "CM02", "crosstraffic": 0, "weight-S": 0, "TCP-gamma": 1e30, "optim": "Full"}
    flags = [f"--cfg=network/{name}:{value}" for name, value in plain.items()]
    engine = simgrid.Engine(["peer", "--log=root.thres:error", *flags])
    platform = table.with_suffix(".xml")
    platform.write_text(
        '<?xml version="1.0"?><!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">'
        f'<platform version="4.1"><cluster id="pod" prefix="c" suffix="" radical="0-{side**3 - 1}"'
        f' speed="1f" bw="{bandwidth}Bps" lat="0s" sharing_policy="SPLITDUPLEX" topology="TORUS"'
        f' topo_parameters="{side},{side},{side}"/></platform>'
    )
    engine.load_platform(str(platform))
    rows = list(csv.reader(table.read_text().splitlines()))[1:]
    chip = engine.host_by_name

    start = time.process_time()
    sent = [simgrid.Comm.sendto_async(chip(f"c{a}"), chip(f"c{b}"), int(n)) for a, b, n in rows]
    engine.run()
    seconds = time.process_time() - start
    print(json.dumps({"cpu_seconds": seconds, "finishes": [flow.finish_time for flow in sent]}))


if __name__ == "__main__":
    main()
