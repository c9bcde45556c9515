"""What fills the phase `other`, where one line such as `trainer.train()` holds the whole step?"""

from collections import Counter

from stepscope.analyses.call_tree import weighed_stacks
from stepscope.analyses.scope import Scope
from stepscope.analyses.stacks import Stacks, library_call
from stepscope.store.database import Database, Row


def library_calls(database: Database, scope: Scope) -> list[Row]:
    """Totals over the steady steps."""
    times: Counter[tuple[str, str]] = Counter()
    for process in database.rows("SELECT process FROM processes WHERE watched"):
        stacks = Stacks(database, process["process"])
        for row in weighed_stacks(database, process["process"], f"phase = 'other' AND {scope.steady}", False):
            if called := library_call(stacks[row["stack"]]):
                times[called.library, called.function] += round(row["ns"] or 0)
    return [{"library": library, "function": function, "time_ns": ns} for (library, function), ns in times.items()]
