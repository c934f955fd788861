"""Times hipgrad beside its peers and the floor. docs/performance.md gives the method."""

import argparse
import importlib
import json
import sys
from collections import deque
from pathlib import Path

import torch
from tqdm import tqdm

sys.path.append(str(Path(__file__).parent.parent / "python"))  # a build in place

import hipgrad
import report
from contest import call_cost, contest
from draws import problems
from point_data import KINDS
from timing import cool_down, copy_rate
from workload import FAMILIES, PEERS, Family


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="*", help=f"any of {', '.join(FAMILIES)}; default: all")
    parser.add_argument("--peers", default=",".join(PEERS), help="of %(default)s; or none")
    parser.add_argument("--match", default="", help="only the rows whose name has this text")
    parser.add_argument("--sweep", action="store_true", help="the family's sweep, not its rows")
    parser.add_argument("--random", type=int, metavar="SEED", help="random problems, not the rows")
    parser.add_argument("--data", choices=KINDS, help="the kind of all random problems' points")
    parser.add_argument("--worst", type=int, default=3, help="how many random problems to explain")
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="also write JSON; only JSON if no FILE"
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the spread of each family's rows")
    arguments = parser.parse_args()
    arguments.peers = set(arguments.peers.lower().split(",")) - {"none"}
    if unknown := (set(arguments.family) - set(FAMILIES)) | (arguments.peers - set(PEERS)):
        parser.error(f"no such family or peer: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    return arguments


def _main() -> None:
    arguments = _arguments()
    card = torch.cuda.get_device_name()
    out = sys.stderr if arguments.json == "-" else sys.stdout
    print(f"{card}, PyTorch {torch.__version__}, copy rate {copy_rate() / 1e6:.2f} TB/s", file=out)
    results = {}
    seed = arguments.random
    peers = arguments.peers - ({"compile"} if seed is not None else set())
    for family_name in arguments.family or FAMILIES:
        family: Family = importlib.import_module(f"families.{family_name}").FAMILY
        groups = {family_name: family.sweep if arguments.sweep else family.workloads}
        if seed is not None:
            groups = {
                name: [make() for make in problems(name, seed, draw, data=arguments.data)]
                for name, draw in family.random.items()
            }
        while groups:
            name = next(iter(groups))
            # Each workload is dropped when it is done, and with it any tensors that it holds.
            pending = deque(each for each in groups.pop(name) if arguments.match in each.name)
            cool_down()
            progress = tqdm(range(len(pending)), desc=name, leave=False, disable=None)
            rows = [contest(pending.popleft(), peers, brief=seed is not None) for _ in progress]
            calls = {} if arguments.sweep or arguments.match or seed is not None else family.calls
            costs = {operator: call_cost(*call) for operator, call in calls.items()}
            results[name] = report.as_json(rows, costs)
            if seed is None:
                print(report.as_text(name, rows, costs), file=out, flush=True)
            elif rows:
                print(report.as_spread(name, rows, arguments.worst), file=out, flush=True)
    run = {
        **hipgrad.build_info(),
        "card": card,
        "seed": seed,
        "copy_rate": copy_rate(),
        "families": results,
    }
    if arguments.chart:
        importlib.import_module("chart").draw(run, arguments.chart)  # only this needs matplotlib
    if arguments.json == "-":
        print(json.dumps(run, indent=1))
    elif arguments.json:
        Path(arguments.json).write_text(json.dumps(run, indent=1))


if __name__ == "__main__":
    _main()
