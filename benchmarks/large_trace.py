"""Shows how the time and peak memory of a first summary grow with the size of the trace.

The trace is a generated step, repeated. Memory follows the number of events, so as many bytes of Python frames or of
very short events take more.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import first_summary, median
from tiling import add_tile_argument, write_tiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[250, 500, 1000, 2000], help="sizes of JSON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gzip", action="store_true", help="compress the traces")
    add_tile_argument(parser)
    options = parser.parse_args()

    print(f"{'JSON MB':>8}{'events':>12}{'wall s':>8}{'CPU s':>8}{'s per GB':>10}{'peak MB':>9}")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.json.gz" if options.gzip else "trace.json")
            tiled = write_tiled(trace, megabytes, options.tile)
            cost = median([first_summary(trace) for _ in range(options.rounds)])
        print(
            f"{tiled.bytes / 1e6:8,.0f}{tiled.events:12,}{cost.seconds:8.2f}{cost.cpu_seconds:8.2f}"
            f"{cost.seconds / tiled.bytes * 1e9:10.2f}{cost.megabytes:9,.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
