"""What came of `stepscope trigger`."""

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import counted, printable
from stepscope.output.terminal import print_line


def print_trigger(console: Console, data: Data) -> None:
    if data["waiting"]:
        done = f" on {data['waiting']:,} of {data['waiting'] + data['saved']:,} ranks" * bool(data["saved"])
        print_line(console, f"The window is still to come{done}. The request stands; once it is saved, read it with")
    else:
        steps = min(row["steps"] for row in data["rows"] if row["steps"] is not None)
        covers = counted(steps, "step") if steps else "part of a step"
        on = f" on {data['saved']:,} ranks" * (data["saved"] > 1)
        print_line(console, f"A window of {covers} is saved in the run folder{on}. Read it with")
    console.print(f"  {printable(data['command'])}", style="cyan", soft_wrap=True)
