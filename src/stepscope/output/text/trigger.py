"""What came of `stepscope trigger`."""

from stepscope.analyses.table import Data
from stepscope.contract.units import counted
from stepscope.output.document import Document, Paragraph


def trigger_text(data: Data) -> Document:
    if data["waiting"]:
        done = f" on {data['waiting']:,} of {data['waiting'] + data['saved']:,} ranks" * bool(data["saved"])
        yield Paragraph(f"The window is still to come{done}. The request stands; once it is saved, read it with")
    else:
        steps = min(row["steps"] for row in data["rows"] if row["steps"] is not None)
        covers = counted(steps, "step") if steps else "part of a step"
        on = f" on {data['saved']:,} ranks" * (data["saved"] > 1)
        yield Paragraph(f"A window of {covers} is saved in the run folder{on}. Read it with")
    yield Paragraph(f"  {data['command']}", "cyan", wraps=False)
