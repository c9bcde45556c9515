"""Says what came of `stepscope trigger`."""

from stepscope.contract.units import counted
from stepscope.launch.triggering import TriggerResult
from stepscope.output.document import Document, Paragraph


def trigger_text(result: TriggerResult) -> Document:
    saved, waiting = result["saved"], result["waiting"]
    if waiting:
        ranks = f" on {waiting:,} of {waiting + saved:,} ranks" if saved else ""
        yield Paragraph(f"The window is still to come{ranks}. The request stands; once it is saved, read it with")
    else:
        steps = min(row["steps"] for row in result["rows"] if row["steps"] is not None)
        covers = counted(steps, "step") if steps else "part of a step"
        ranks = f" on {saved:,} ranks" if saved > 1 else ""
        yield Paragraph(f"A window of {covers} is saved in the run folder{ranks}. Read it with")
    yield Paragraph(f"  {result['command']}", "cyan", wraps=False)
