"""Every public name in Python, from its signature and its docstring."""

import inspect

import stepscope
from reference import markdown
from reference.docstrings import whole

SECTIONS = {
    "Recording": ("profile", "cycle", "step", "pause", "resume"),
    "Collectors": ("Operators", "Memory", "Stacks", "DeviceOnly", "ExecutionGraph", "Nsight", "Collector", "Window"),
    "Labels": ("annotate", "task", "mark", "counter", "wrap", "formula", "Cost"),
    "Reading": ("load", "Profile", "Result", "diff"),
    "Timing a function": ("benchmark",),
    "Errors": ("StepscopeError", "ProfilerBusy", "ScheduleError", "CollectorUnavailable", "StepscopeWarning"),
}
_WITH_MEMBERS = ("profile", "Profile", "Result")
# Users are handed these, or write their own, and never call them.
_WITHOUT_SIGNATURE = ("Profile", "Result", "Window", "Collector", *SECTIONS["Errors"])


def page():
    from stepscope.compat.ray import fit

    assert sorted(name for names in SECTIONS.values() for name in names) == sorted(stepscope.__all__)
    parts = ["Later releases keep the names on this page. Any other module or attribute is private."]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names for part in _entry("stepscope", getattr(stepscope, name)))]
    return markdown.page("Python", *parts, "## Ray Train", *_entry("stepscope.compat.ray", fit))


def _entry(module, value):
    name = value.__name__
    yield f"### {'The class ' * (name == 'Profile')}{name}"  # Otherwise two headings would differ only in case.
    yield "" if name in _WITHOUT_SIGNATURE else f"`{module}.{_signature(name, value)}`"
    yield whole(value)
    if name in _WITH_MEMBERS:
        members = {each: member for each, member in vars(value).items() if not each.startswith("_")}
        rows = [(f"`{_signature(each, member)}`", _meaning(each, member)) for each, member in members.items()]
        yield markdown.table(("Member", "Meaning"), rows)


def _meaning(name, member):
    from stepscope.cli.main import _parser

    is_command = name in _parser().commands
    assert is_command or member.__doc__, f"{name} has no docstring"
    return " ".join([f"As [`{name}`](commands.md#{name})." * is_command, *(member.__doc__ or "").split()]).strip()


def _signature(name, value):
    if isinstance(value, property):
        return name
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature([each for each in plain if each.name != 'self'])}"
