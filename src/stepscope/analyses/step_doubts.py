"""Why the step time that is quoted may not be that of an ordinary step."""

from stepscope.analyses.scope import Scope
from stepscope.analyses.steps import no_steps
from stepscope.contract.warnings import NO_STEADY_STEPS, warning
from stepscope.store.database import Database, Row


def step_doubts(database: Database, scope: Scope) -> list[Row]:
    if not scope.kind:
        return [no_steps(database)]
    distorted = database.value(
        f"SELECT count(*) FROM steps JOIN processes USING (process) "
        f"WHERE watched AND tool IS NULL AND (recorded > 0 OR warmup) AND {scope.steady}"
    )
    message = "Every step was warm-up or ran under a window, so the step time is higher than that of an ordinary step."
    return [warning(NO_STEADY_STEPS, message, distorted)] if distorted else []
