"""The report's memory view as a page of its own, which the xformers drop-in writes for one window."""

from stepscope.analyses.memory.history import OwnerRow
from stepscope.analyses.memory.usage import MemoryResult
from stepscope.output.document import with_warnings
from stepscope.output.html.page import PageContent, page
from stepscope.output.html.static import static_html
from stepscope.output.html.view import Budget
from stepscope.output.html.views.memory import history_view
from stepscope.output.text.memory import memory_text

_PLAIN_ROWS = 20


def memory_page(result: MemoryResult[OwnerRow]) -> str:
    def content(budget: Budget) -> PageContent:
        return PageContent("Memory", {"memory": history_view(result, budget)})

    largest: MemoryResult[OwnerRow] = {**result, "rows": result["rows"][:_PLAIN_ROWS]}
    plain = static_html(with_warnings(memory_text(largest), result["warnings"]))
    return page(content, plain, str).decode()
