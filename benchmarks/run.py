"""`make bench`: time each paper and the data layer, print a table and write `runs/bench.json`.

Each benchmark runs in a separate process, to isolate its peak memory. Pass names to run a
subset: `make bench ARGS="data"`.
"""

import argparse
import json
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import analysis
import cli_latency
import data_layer
import dicom_loading
import evaluation
import inductor
import models
import plain_torch
import pretraining
import throughput
import torch
from rich.console import Console
from rich.table import Table
from timing import DEVICE

from echo_lightning.workflows.run_directory import describe_hardware

BENCHMARKS = {
    "data": data_layer.benchmark_echonet_loading,
    "dicom": dicom_loading.benchmark_dicom_loading,
    "manifest": data_layer.benchmark_manifest,
    "bootstrap": evaluation.benchmark_bootstrap,
    "analysis": analysis.benchmark_analysis,
    "trainer": throughput.benchmark_throughput,
    "trainer-compiled": partial(throughput.benchmark_throughput, "--compile=true"),
    "inductor": inductor.benchmark_inductor,
    "plain": plain_torch.benchmark_plain_torch,
    "gemtrans": models.benchmark_gemtrans,
    "pretraining": pretraining.benchmark_pretraining,
    "echognn": models.benchmark_echognn,
    "pulseheart": models.benchmark_pulseheart,
    "echoglad": models.benchmark_echoglad,
    "graphecv": models.benchmark_graphecv,
    "mi": models.benchmark_mi,
    "transporter": models.benchmark_transporter,
    "waits": cli_latency.benchmark_commands,
}
OPT_IN_BENCHMARKS = {"waits", "trainer-compiled", "inductor", "plain"}  # each takes minutes
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit of `ru_maxrss`


def run_benchmark(name: str) -> list[dict]:
    """Run the benchmark `name`, printing and returning one row of `bench.json` per timing."""
    rows = []
    for label, seconds, *extras in BENCHMARKS[name]():
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT_BYTES
        row = {"paper": name, "work": label, "seconds": seconds, "peak_gb": peak_bytes / 1e9}
        if DEVICE.type == "cuda":
            row["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if extras:
            row["details"] = extras[0]
        print(f"{name}: {describe_work(row)}: {seconds:.3g} s, {row['peak_gb']:.2f} GB", flush=True)
        rows.append(row | {"hardware": describe_hardware(DEVICE, 1)})
    return rows


def describe_work(row: dict) -> str:
    """Return the label of `row`, with its further measurements."""
    details = ", ".join(f"{name} {value:.3g}" for name, value in row.get("details", {}).items())
    return f"{row['work']} ({details})" if details else row["work"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    default_names = [name for name in BENCHMARKS if name not in OPT_IN_BENCHMARKS]
    names = parser.parse_args().names or default_names
    if unknown_names := set(names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {min(unknown_names)}; choose from {', '.join(BENCHMARKS)}")

    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [row for results in pool.map(run_benchmark, names) for row in results]
    table = Table("", "Work", "Seconds", "Peak GB so far", title=rows[0]["hardware"])
    for row in rows:
        table.add_row(
            row["paper"], describe_work(row), f"{row['seconds']:.3g}", f"{row['peak_gb']:.1f}"
        )
    Console().print(table)
    Path("runs").mkdir(exist_ok=True)
    Path("runs/bench.json").write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
