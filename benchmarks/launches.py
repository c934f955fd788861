"""Prints the launches of every named row as JSON. It runs nothing, so the emulator serves."""

import importlib
import json
from collections.abc import Iterator
from dataclasses import asdict

import torch

import hipgrad
from hipgrad._explain import Launch
from workload import FAMILIES, Workload, materialized


def _launches(workload: Workload) -> Iterator[Launch]:
    with torch.device("meta"):
        described = workload.inputs()
    inputs = [materialized(x) for x in described]
    found = hipgrad.explain(
        workload.ours, *(x.requires_grad_(bool(workload.backward)) for x in inputs)
    )
    launches = [*found.launches, *(found.backward.launches if found.backward else ())]
    yield from (launch for launch in launches if launch.kernel != "blas")


if __name__ == "__main__":
    families = [importlib.import_module(f"families.{name}").FAMILY for name in FAMILIES]
    rows = [workload for family in families for workload in family.workloads]
    print(json.dumps({row.name: list(map(asdict, _launches(row))) for row in rows}))
