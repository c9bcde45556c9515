"""How near does an unchanged replay come to the measured step, on GPU traces that have steps?

    python benchmarks/replay.py SOURCE ...

docs/figures.md has it for public captures from the repositories of HolisticTraceAnalysis, TraceLens, PyTorch's
TensorBoard plugin and others. Where the host is the limit, the replay is nearly a sum and its error proves little. So
the traces with over a quarter of the critical path on the device are also scored apart. "Stalls kept" is the share of
the step in waits that the capture does not explain. Those keep their recorded length, and so flatter the error.
"""

import argparse
from pathlib import Path
from statistics import median

import stepscope


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", type=Path)
    errors, on_device = [], []
    print("| Trace | Step, ms | Error | Path on the device | Stalls kept | With kernels halved |")
    print("|---|--:|--:|--:|--:|--:|")
    for source in parser.parse_args().sources:
        profile = stepscope.load(source)
        if not (profile.steps().rows and profile.device().rows):
            continue
        result = profile.whatif(speedup="kernel=all:2")
        path = sum(row["replay_ns"] for row in result.rows)
        share = sum(row["replay_ns"] for row in result.rows if row["on"] == "device") / path
        errors.append(abs(result.replay_error))
        on_device += errors[-1:] * (share > 0.25)
        print(
            f"| `{source.name.partition('.')[0]}` | {result.step_ns / 1e6:,.1f} | {result.replay_error:+.1%} "
            f"| {share:.0%} | {result.unexplained_ns / result.step_ns:.0%} "
            f"| {result.predicted_ns / result.replay_ns - 1:+.0%} |"
        )
    for title, chosen in (("All", errors), ("With over a quarter of the path on the device", on_device)):
        print(f"\n{title}: {len(chosen)} traces, median error {median(chosen):.2%}, worst {max(chosen):.1%}")


if __name__ == "__main__":
    main()
