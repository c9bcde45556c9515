"""What torch.compile did: its graph breaks, its recompiles, its functions and what its kernels were made from."""

from stepscope.analyses.compile.overview import compile_overview
from stepscope.diagnose.wording import break_effects, recompile_details
from stepscope.output.columns import BYTES, CALLS, FLOPS, TIME, ColumnSpec
from stepscope.output.html.names import place
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text.compile import STAGES, function_name, overview_sentences

_REASON, _FIX = ColumnSpec("reason", "Why", "text"), ColumnSpec("fix", "Fix", "detail")
_DETAILS = ColumnSpec("details", "What follows", "detail")
_BREAK_COLUMNS = (
    LINE,
    _REASON,
    ColumnSpec("crossings", "Crossed a step", "ratio"),
    ColumnSpec("cost_ns", "Cost a step", "ns", "Guards and wrappers of the regions that it adds", has_bar=True),
    ColumnSpec("eager_ns", "Left eager a step", "ns", "Operators that run uncompiled because of it, in a step"),
    _DETAILS,
    _FIX,
)
_RECOMPILE_COLUMNS = (
    LINE,
    _REASON,
    ColumnSpec("count", "Times", "count"),
    TIME._replace(title="Compiling, in all"),
    ColumnSpec("hit_limit", "Limit hit", "yes"),
    _DETAILS,
    ColumnSpec("guard", "Guard", "detail"),
    _FIX,
)
_CUDA_GRAPH_COLUMNS = (LINE, ColumnSpec("event", "Graph", "text"), _REASON, ColumnSpec("count", "Times", "count"), _FIX)
_FUNCTION_COLUMNS = (
    ColumnSpec("name", "Function", "code"),
    LINE._replace(help="Where the function begins"),
    ColumnSpec("compilations", "Times", "count"),
    TIME._replace(title="Compiling, in all"),
    *(ColumnSpec(key, f"{title}, in all", "ns") for key, title in STAGES.items()),
    ColumnSpec("cache_hits", "Cache hits", "count"),
    ColumnSpec("guards_ns", "Guards a step", "ns"),
)
_KERNEL_COLUMNS = (
    ColumnSpec("kernel", "Kernel", "kernel"),
    ColumnSpec("operator", "Kernel on the CPU", "operator"),
    TIME._replace(title="Time, recorded steps"),
    ColumnSpec("places", "Lines", "line"),
    CALLS,
    FLOPS,
    BYTES,
    ColumnSpec("made_from", "Made from", "detail"),
)
_MOST_SOURCES = 12
_HAS_SIGNS_OF_IT = """
    SELECT EXISTS (FROM compilations) OR EXISTS (FROM compiled_regions)
           OR EXISTS (FROM device_events WHERE name LIKE 'triton%_fused_%')
"""


def view(subject: Subject, budget: Budget) -> View:
    if not subject.database.value(_HAS_SIGNS_OF_IT):
        raise Absent("")
    result = compile_overview(subject.database, subject.summary)
    breaks = [{**each, "details": " ".join(break_effects(each))} for each in result["breaks"]]
    again = [
        {**each, "details": " ".join(recompile_details(each)), "guard": None if subject.is_shared else each["guard"]}
        for each in result["recompiles"]
    ]
    kernels = [
        {
            **each,
            "kernel": subject.kernel_labels.get(each["name"]),
            "operator": None if each["name"] in subject.kernel_labels else each["name"],
            "places": list(dict.fromkeys(filter(None, (place(at["file"], at["line"]) for at in each["sources"]))))[:3],
            "made_from": "; ".join(
                f"{part['share']:.0%} {part['operator']} in {part['path'] or 'the model'}"
                + (f" at {place(part['file'], part['line'])}" if part["file"] else "")
                for part in each["sources"][:_MOST_SOURCES]
            ),
        }
        for each in result["fused_kernels"]
    ]
    parts = (
        ("Graph breaks", breaks, _BREAK_COLUMNS),
        ("Recompiles", again, _RECOMPILE_COLUMNS),
        ("CUDA graphs", result["cuda_graphs"], _CUDA_GRAPH_COLUMNS),
        ("Functions", [{**row, "name": function_name(row)} for row in result["rows"]], _FUNCTION_COLUMNS),
        ("Fused kernels", kernels, _KERNEL_COLUMNS),
    )
    if not any(rows for _, rows, _ in parts):
        raise Absent("")
    return {
        "lead": " ".join(overview_sentences(result)).replace("`", ""),
        "tables": [table(title, rows, columns, budget.rows) for title, rows, columns in parts if rows],
        "notes": subject.notes(own=result["warnings"]),
    }
