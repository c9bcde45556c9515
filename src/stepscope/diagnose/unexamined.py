"""Operators that run only in steps which the window missed can be neither blamed nor cleared."""

from stepscope.analyses.lines import SAMPLES_WITH_LINES
from stepscope.analyses.scope import ORDINARY
from stepscope.contract.warnings import WORK_OUTSIDE_WINDOW, warning
from stepscope.diagnose.ledger import Ledger
from stepscope.diagnose.pieces import Activity, Sampled
from stepscope.diagnose.suspect import heaviest
from stepscope.diagnose.wording import at, ms
from stepscope.store.database import Row

_WORTH_A_NOTE = 0.1  # of the step


def unexamined(ledger: Ledger) -> list[Row]:
    def was_missed(piece: Sampled) -> bool:
        is_compiled = any("torch/_dynamo/" in (frame.file or "") for frame in piece.frames)  # its lines are not traced
        return piece.comes_in_bursts and piece.kind == ledger.scope.kind and not is_compiled

    lines = heaviest((each.place, each.ns) for each in ledger.sampled(Activity.TORCH) if was_missed(each))
    is_large = lines and lines[0][1] >= _WORTH_A_NOTE * ledger.times.step_ns
    if not (is_large and ledger.rows("FROM traced_lines WHERE process = $1 LIMIT 1")):
        return []
    place, ns = lines[0]
    step = ledger.database.value(
        f"""
        SELECT min(step) FROM {SAMPLES_WITH_LINES} JOIN steps USING (process, step)
        WHERE process = ? AND file = ? AND line = ? AND {ORDINARY} AND kind = ?
        """,
        [ledger.id, *place, ledger.scope.kind],
    )
    remedy = f"--window-start {step}" if ledger.process["command"] else f"a window over step {step}"
    message = (
        f"{at(place)} takes {ms(ns)} a step on average, in steps that the window missed. To learn whether that can "
        f"be saved, record again with {remedy}."
    )
    return [warning(WORK_OUTSIDE_WINDOW, message)]
