"""python -m benchmarks.sweep [NAME_SUBSTRING ...]

Times each interface against its baselines on random shapes, and lists the lowest speed-ups.
"""

import argparse
import json
import os
from pathlib import Path
from random import Random

AVX2_ONLY = {
    "DEEPEMBED_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="such as step or train/lstm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=6, help="for each interface")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--avx2", action="store_true", help="limit this package and PyTorch to AVX2"
    )
    parser.add_argument("--baselines", nargs="+", default=["eager"], help="compiled, onnxruntime")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    os.environ.update(AVX2_ONLY if args.avx2 else {}, DEEPEMBED_STRICT="1")

    # The libraries read those limits as they load.
    import torch

    from deepembed_ext.bench import measure, report

    from .draws import INTERFACES, sample_shape

    torch.set_num_threads(args.threads or torch.get_num_threads())
    measure.retain_freed_memory()
    results = []
    for interface, (make_case, _) in INTERFACES.items():
        rng = Random(f"{args.seed} {interface}")
        for _ in range(args.draws * any(substring in interface for substring in args.only)):
            shape = sample_shape(interface, rng)
            torch.manual_seed(0)
            torch.compiler.reset()
            runners, errors = report.make_runners(
                make_case(shape), ["fused", *args.baselines], measure.CPU
            )
            if errors:
                raise SystemExit(f"{interface} {shape}: {errors}")
            if len(runners) == 1:
                continue
            samples = measure.sample_timings(
                runners, measure.CPU, repeat_count=5, sample_seconds=0.01
            )
            # Noise dominates a small difference, so measure it again with more repeats.
            if report.compare_timings(samples)["speedup"] < 1.2:
                samples = measure.sample_timings(
                    runners, measure.CPU, repeat_count=21, sample_seconds=0.01
                )
            result = {"workload": interface, "shape": shape, **report.compare_timings(samples)}
            results.append(result)
            print(*result.values(), flush=True)
    if args.json:
        lines = ",\n".join(map(json.dumps, results))
        machine = json.dumps(report.describe_machine(measure.CPU) | {"seed": args.seed})
        args.json.write_text(f'{{"machine": {machine}, "results": [\n{lines}\n]}}\n')
    print("\nLowest speed-ups:")
    for result in sorted(results, key=lambda result: result["speedup"])[:10]:
        print(*result.values())


if __name__ == "__main__":
    main()
