"""What torch.compile did, as text. The report's view uses the same sentences."""

from collections import defaultdict
from collections.abc import Iterator

from stepscope.analyses.compile.breaks import Break
from stepscope.analyses.compile.kernels import FusedKernel
from stepscope.analyses.compile.overview import AgainstEager, CompiledFunction, CompileResult, CudaGraphCause
from stepscope.analyses.compile.recompiles import Recompile
from stepscope.contract.units import UNKNOWN, counted, duration, location, percent
from stepscope.costs.formulas.fused import fused_operators
from stepscope.diagnose.assumptions import MOST_GAIN_OF_COMPILING
from stepscope.diagnose.wording import at, break_effects, recompile_details
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable

STAGES = {"tracing_ns": "Tracing", "autograd_ns": "Autograd", "lowering_ns": "Lowering", "kernels_ns": "Kernels"}
_MOST_LISTED, _MOST_KERNELS = 12, 5


def compile_text(result: CompileResult) -> Document:
    if not (result["rows"] or result["breaks"] or result["fused_kernels"] or result["against_eager"]):
        yield Paragraph("This capture shows no sign of torch.compile.")
        return
    for number, sentence in enumerate(overview_sentences(result)):
        yield Paragraph(sentence, "" if number else "bold")
    yield from _listed("Graph breaks", [_break_lines(each) for each in result["breaks"]])
    yield from _listed("Recompiles", [_recompile_lines(each) for each in result["recompiles"]])
    yield from _listed("CUDA graphs", [_cuda_graph_lines(each) for each in result["cuda_graphs"]])
    yield from _kernels_text(result["fused_kernels"][:_MOST_KERNELS])
    if rows := result["rows"]:
        yield BLANK
        yield TextTable(
            [
                TextColumn("Function", [function_name(row) for row in rows], is_text=True),
                TextColumn("Times", [str(row["compilations"] or UNKNOWN) for row in rows]),
                TextColumn("Compiling", [duration(row["duration_ns"]) for row in rows]),
                TextColumn("Guards", [duration(row["guards_ns"]) for row in rows]),
            ]
        )
        if len(rows) < result.get("total_rows", 0):
            yield Paragraph(f"{len(rows):,} of {result['total_rows']:,} rows; --limit shows more.", "dim")


def overview_sentences(result: CompileResult) -> Iterator[str]:
    if result["against_eager"]:
        yield _verdict(result["against_eager"])
    if result["duration_ns"]:
        times = {title.lower(): result.get(key) for key, title in STAGES.items()}
        stages = ", ".join(f"{name} {duration(ns)}" for name, ns in times.items() if isinstance(ns, int) and ns)
        took = f"Compiling took {duration(result['duration_ns'])} in {counted(result['compilations'], 'compilation')}"
        yield f"{took}: {stages}." if stages else f"{took}."
    if looked_for := (result["cache_hits"] or 0) + (result["cache_misses"] or 0):
        yield f"Inductor's cache had {result['cache_hits']:,} of {counted(looked_for, 'graph')}."
    if result["compiled_share"] is not None and result["regions"] is not None:
        entering = (
            f"guards take {duration(result['guards_ns'] or 0)} and wrappers {duration(result['wrappers_ns'] or 0)}"
        )
        regions = counted(round(result["regions"], 1), "compiled region")
        yield f"{percent(result['compiled_share'])} of a step runs compiled. It enters {regions}, whose {entering}."
    if (needed := result["break_even_speedup"]) and not result["against_eager"]:
        steps = f"This run's {counted(result['steps'], 'step')} took {duration(result['step_ns'])} each"
        if needed > MOST_GAIN_OF_COMPILING:
            yield f"{steps}, which is too little to pay for compiling. So eager is faster over a run this short."
        else:
            yield f"{steps}. To pay for compiling, they would have to be {needed:.2f} times as fast as eager ones."
        yield "`stepscope tune --only compile` measures the gain."


def function_name(row: CompiledFunction) -> str:
    if not row["file"]:
        return f"Region {row['region']}" if row["region"] else "Unnamed"
    place = at((row["file"], row["resumes_at"] or row["line"]))
    notes = {"limit": ", past its limit", "eager": ", eager", "failed": ", failed"}.get(row["outcome"], "")
    return f"{row['function']} {'after' if row['resumes_at'] else 'at'} {place}{notes}"


def _verdict(measured: AgainstEager) -> str:
    cost = f"the {duration(measured['one_off_ns'])} of compiling"
    if measured["verdict"] == "no_difference":
        return f"Measured: compiled steps are no faster than eager ones, so nothing pays for {cost}."
    if measured["verdict"] == "slower":
        return (
            f"Measured: eager steps are {1 / measured['speedup']:.2f} times as fast as compiled ones, and save {cost}."
        )
    paid = f", which pays for {cost} by step {measured['payback_step']:,}" if measured["payback_step"] else ""
    return f"Measured: compiled steps are {measured['speedup']:.2f} times as fast as eager ones{paid}."


def _kernels_text(kernels: list[FusedKernel]) -> Document:
    def largest(kernel: FusedKernel) -> str:
        shares: defaultdict[str, float] = defaultdict(float)
        for each in kernel["sources"]:
            shares[each["operator"]] += each["share"]
        ranked = sorted(shares, key=lambda name: -shares[name])
        return (
            ", ".join(f"{name} {percent(shares[name])}" for name in ranked[:2])
            or fused_operators(kernel["name"])
            or UNKNOWN
        )

    if kernels:
        yield BLANK
        yield TextTable(
            [
                TextColumn("Longest fused kernels", [each["name"] for each in kernels], is_text=True),
                TextColumn("Calls", [f"{each['calls']:,}" for each in kernels]),
                TextColumn("Time", [duration(each["duration_ns"]) for each in kernels]),
                TextColumn("Made from", list(map(largest, kernels)), is_text=True),
            ]
        )


def _listed(title: str, entries: list[list[str]]) -> Document:
    if entries:
        yield BLANK
        yield Paragraph(title, "bold")
    for number, (place, *lines) in enumerate(entries[:_MOST_LISTED], 1):
        yield Paragraph(f"{number}. {place}", "cyan", "   ")
        yield from (Paragraph(f"   {line}", indent="   ") for line in lines)
    if len(entries) > _MOST_LISTED:
        yield Paragraph(f"These are {_MOST_LISTED} of {len(entries):,}; --format json has all.", "dim")


def _break_lines(each: Break) -> list[str]:
    if each["crossings"]:
        price = f", which costs {duration(each['cost_ns'])}" if each["cost_ns"] else ""
        cost = f"Crossed {counted(round(each['crossings'], 1), 'time')} a step{price}."
    else:
        cost = "" if each["crossings"] is None else "The recorded steps did not cross it."
    reason = f"{each['reason']} torch says: {each['torch_reason']}." if each["kind"] == "other" else each["reason"]
    text = " ".join(filter(None, (reason, cost, *break_effects(each))))
    return [location(each["file"], each["line"], each["function"]), text, f"Fix: {each['fix']}"]


def _recompile_lines(each: Recompile) -> list[str]:
    guard = [f"Guard: {each['guard']}"] if each["guard"] else []
    return [_place(each), " ".join((each["reason"], *recompile_details(each))), *guard, f"Fix: {each['fix']}"]


def _cuda_graph_lines(each: CudaGraphCause) -> list[str]:
    what = "Left out" if each["event"] == "skipped" else f"Recorded again {counted(each['count'], 'time')}"
    function = f" for {each['function']}" if each["function"] else ""
    return [
        _place(each),
        f"{what}{function}. {each['reason']} torch says: {each['torch_reason']}.",
        f"Fix: {each['fix']}",
    ]


def _place(each: Recompile | CudaGraphCause) -> str:
    return location(each["file"], each["line"], None) if each["file"] else "No line of your code"
