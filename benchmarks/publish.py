"""python -m benchmarks.publish

Rewrites the docs' tables between `<!-- name -->` and `<!-- end -->`, and their chart, from the
files in benchmarks/results.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/accuracy.md"]
Result = dict[str, Any]

NETWORKS = {"load": "Load forecasting", "sales": "Sales forecasting", "claims": "Insurance claims"}
MAX_STEP_HIDDEN_SIZE = 128


def read_results(name: str) -> Any:
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


def format_table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], left_aligned_count: int = 1
) -> str:
    rule = "|".join(["---"] * left_aligned_count + ["---:"] * (len(headings) - left_aligned_count))
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in (headings, *rows))
    return "\n".join([header, f"|{rule}|", *body])


def format_comparison(result: Result) -> list[str]:
    """Returns the fused time, the fastest baseline's time, and the speed-up."""
    times = dict(result["milliseconds"])
    fused_time, baseline = times.pop("fused"), min(times, key=times.get)
    return [f"{fused_time:.3g}", f"{times[baseline]:.3g} ({baseline})", f"{result['speedup']:.2f}x"]


def format_headlines() -> str:
    results = {result["workload"]: result for result in read_results("workloads")["results"]}
    rows = []
    for name, title in NETWORKS.items():
        step, loop = (
            format_comparison(results[f"step/{name}"]),
            format_comparison(results[f"loop/{name}"]),
        )
        rows.append([title, step[1], step[0], step[2], loop[0], loop[2]])
    headings = ["PyTorch, ms", "`de.fit`, ms", "Speed-up", "Custom loop, ms", "Speed-up"]
    return format_table(["Training step", *headings], rows)


def format_workloads() -> str:
    content, rows = read_results("workloads"), []
    for result in content["results"]:
        memory, gflops = result["peak_bytes"], result["gflops"]
        rows.append(
            [
                result["workload"],
                *format_comparison(result),
                "{:.2f} to {:.2f}".format(*result["speedup_range"]),
                f"{gflops / content['machine']['peak_gflops']:.0%}" if gflops else "",
                f"{memory['fused'] / memory['eager']:.0%}" if memory["fused"] else "",
            ]
        )
    headings = [
        "Workload",
        "Fused, ms",
        "Best baseline, ms",
        "Speed-up",
        "Range",
        "Of peak",
        "Memory",
    ]
    return format_table(headings, rows)


def format_machine() -> str:
    info = read_results("workloads")["machine"]
    return (
        f"The machine is virtual: {info['threads']} cores of an {info['processor']}, "
        f"whose measured float32 peak is {info['peak_gflops']} GFLOP/s,\n"
        f"with torch {info['torch']}."
    )


def read_sweep_results() -> list[Result]:
    return read_results("sweep")["results"]


def _is_small_step(result: Result) -> bool:
    return (
        result["workload"].startswith("step/") and result["shape"]["hidden"] <= MAX_STEP_HIDDEN_SIZE
    )


def format_sweep() -> str:
    results = read_sweep_results()
    groups = {result["workload"]: [] for result in results}
    for result in results:
        groups[result["workload"]].append(result)
    groups[f"**every step, hidden up to {MAX_STEP_HIDDEN_SIZE}**"] = list(
        filter(_is_small_step, results)
    )

    rows = []
    for name, group in groups.items():
        ratios = [result["speedup"] for result in group]
        summary = (geometric_mean(ratios), min(ratios), max(ratios))
        rows.append([name, len(group), *(f"{ratio:.2f}x" for ratio in summary)])
    return format_table(["Interface", "Shapes", "Geometric mean", "Worst", "Best"], rows)


def _format_worst(results: list[Result], count: int = 5) -> str:
    results = sorted(results, key=lambda result: result["speedup"])[:count]
    rows = (
        [result["workload"], _format_shape(result), *format_comparison(result)]
        for result in results
    )
    return format_table(["Interface", "Shape", "Fused, ms", "Baseline, ms", "Speed-up"], rows, 2)


def _format_shape(result: Result) -> str:
    sizes = result["shape"].items()
    return ", ".join(
        key if size is True else f"{key} {size:,}" for key, size in sizes if size is not False
    )


def format_worst_layers() -> str:
    layers = [
        result
        for result in read_sweep_results()
        if result["workload"].startswith(("train/", "eval/"))
    ]
    return _format_worst(layers)


def format_worst_steps() -> str:
    return _format_worst(list(filter(_is_small_step, read_sweep_results())))


def format_analytics() -> str:
    def format_cell(result: Result, name: str) -> str:
        score = f", {result['scores'][name]}" if "scores" in result else ""
        return f"{result['seconds'][name]:.3g} s{score}"

    results = sorted(read_results("analytics")["results"], key=lambda result: result["workload"])
    rows = (
        [
            result["workload"],
            _format_shape(result),
            format_cell(result, "deepembed"),
            "; ".join(
                f"{name} {format_cell(result, name)}"
                for name in result["seconds"]
                if name != "deepembed"
            ),
        ]
        for result in results
    )
    return format_table(["Interface", "Data", "deepembed", "Baselines"], rows, 4)


def format_startup() -> str:
    return format_table(["Startup", "ms"], read_results("analytics")["startup"].items())


def format_accuracy() -> str:
    runs = read_results("accuracy")
    frame = pd.DataFrame(runs.values(), pd.MultiIndex.from_tuples(key.split() for key in runs))
    rows = []
    for (task, model), model_runs in frame.groupby(level=[0, 1]):
        model_runs = model_runs.dropna(axis=1)

        def format_score(name: str, model_runs: pd.DataFrame = model_runs) -> str:
            digits = {"MSE": ",.0f", "sMAPE": ".2f", "MASE": ".3f", "AUC": ".4f"}[name]
            low, mean, high = (
                format(statistic, digits)
                for statistic in model_runs[name].agg(["min", "mean", "max"])
            )
            return f"{name} {mean} ({low} to {high})"

        scores = "; ".join(
            format_score(name) for name in ("MSE", "sMAPE", "MASE", "AUC") if name in model_runs
        )
        percentages = (
            f"{model_runs[name].mean():.1%}" if name in model_runs else ""
            for name in ("coverage", "total")
        )
        title = f"**{model}**" if model == "deepembed" else model
        rows.append([task, title, scores, *percentages, f"{model_runs['seconds'].mean():.1f}"])
    return format_table(
        ["Task", "Model", "Test score", "80% interval", "Total", "Seconds"], rows, 3
    )


SECTIONS: dict[str, Callable[[], str]] = {
    formatter.__name__.removeprefix("format_"): formatter
    for formatter in (
        format_headlines,
        format_workloads,
        format_machine,
        format_sweep,
        format_worst_layers,
        format_worst_steps,
        format_analytics,
        format_startup,
        format_accuracy,
    )
}


def render_sections(text: str) -> str:
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{SECTIONS[match[1]]()}\n\n<!-- end -->",
        text,
    )


def draw_chart(path: Path) -> None:
    results, rng = read_sweep_results(), np.random.default_rng(0)
    names = list(dict.fromkeys(result["workload"] for result in results))
    axes = Figure((8, 7), layout="constrained").subplots()
    rows = [names.index(result["workload"]) + rng.uniform(-0.2, 0.2) for result in results]
    axes.scatter([result["speedup"] for result in results], rows, 18, alpha=0.8, linewidths=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [1, 2, 3, 5, 10, 30, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel(f"Speed-up on an {read_results('workloads')['machine']['processor']}")
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_sections(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(ROOT / "docs/figures/speed.png")
