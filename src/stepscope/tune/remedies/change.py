"""What a remedy is given, and what it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import ModelPart, Override, Scalar, SeenCall, SeenLoader, SeenModel, Site, Survey
from stepscope.tune.editing.edits import Edit, after_imports, call_method, literal, set_arguments
from stepscope.tune.editing.source import Located, SourceFile, Sources
from stepscope.tune.measuring.schedule import Reshaping

WORTH_A_TRIAL = 0.03  # of the step
_LOADS_AN_OPTIMIZER = m.Attribute(attr=m.Name("load_state")) | m.Attribute(
    m.MatchIfTrue(lambda node: "opt" in cst.Module([]).code_for_node(node).lower()), m.Name("load_state_dict")
)
_SETTINGS_CLASS = m.Name(m.MatchRegex(r"\w*(Arguments|Config)"))


@dataclass(frozen=True)
class Way:
    """One way to make a change. Only one that consists of edits can go into a patch."""

    edits: Sequence[Edit] = ()
    overrides: Sequence[Override] = ()
    environment: Mapping[str, str | None] = field(default_factory=dict)  # None unsets a variable.


@dataclass(frozen=True, kw_only=True, eq=False)
class Change:
    """A remedy as it applies to one program."""

    label: str  # It names the change in a table.
    instruction: str  # It tells a person how to make it.
    ways: Sequence[Way | None]  # The next is tried if one fails or changes the results. None is one that cannot be had.
    promise: float  # The share of the step that it is likely to save, which decides the order of trials.
    site: Site | None = None
    caution: str = ""  # What a short trial cannot show about it.
    group: str = ""  # A patch has at most one change of a group.
    lowers_precision: bool = False
    compiles: bool = False  # It makes the program compile, which takes a trial far longer.
    reshaping: Reshaping | None = None


def edited(edits: Iterable[Edit | None]) -> Way | None:
    """Make a way of these edits, unless one of them has no safe place."""
    wanted = list(edits)
    possible = list(filter(None, wanted))
    return Way(edits=possible) if wanted and len(possible) == len(wanted) else None


def overridden(*overrides: Override) -> Way:
    return Way(overrides=overrides)


@dataclass(frozen=True)
class Program:
    """What is known of the program: its survey, its source, and its findings' remedies with their shares."""

    survey: Survey
    sources: Sources
    findings: Sequence[tuple[object, float]]

    @property
    def on_gpu(self) -> bool:
        return self.survey.device_type != "cpu"

    @property
    def trains(self) -> bool:
        return self.survey.backward is not None or self.survey.backwards_per_step > 0 or bool(self.survey.optimizers)

    @property
    def cores_per_rank(self) -> int:
        return max(self.survey.cores // max(self.survey.world_size, 1), 1)

    @property
    def main_file(self) -> SourceFile | None:
        return next(iter(self.sources.files(self.survey.loop)), None)

    @property
    def trainer(self) -> SeenCall | None:
        """The arguments of Hugging Face's Trainer, if that runs the loop."""
        return next(iter(self.calls("training_arguments")), None)

    @property
    def lightning(self) -> SeenCall | None:
        return next(iter(self.calls("lightning_trainer")), None)

    @property
    def may_resume(self) -> bool:
        """Whether it can load an optimizer's state, which then comes from a run without the change."""
        return bool(self.trainer or self.lightning or any(self.mentions(_LOADS_AN_OPTIMIZER)))

    def calls(self, *names: str) -> list[SeenCall]:
        return [call for call in self.survey.calls if call.name in names and not call.is_torchs]

    def found(self, *remedies: object) -> float:
        """Return the share of the step that findings expect of these remedies, or of remedies of these classes."""
        return sum(share for each, share in self.findings if each in remedies or type(each) in remedies)

    def located(self, call: SeenCall) -> Located | None:
        """Find the call in the source, if the user's own code makes it."""
        found = self.sources.call_at(call.site) if call.is_direct else None
        if found and call.name == "training_arguments":  # A parser makes them too, and takes no such keywords.
            is_constructor = m.matches(found.call.func, _SETTINGS_CLASS | m.Attribute(attr=_SETTINGS_CLASS))
            return found if is_constructor else None
        return found

    def with_arguments(self, calls: Sequence[SeenCall], **values: Scalar) -> list[Way | None]:
        """Return the ways to give these calls these keyword arguments. None removes one."""
        code = {name: None if value is None else literal(value) for name, value in values.items()}
        return [
            edited(set_arguments(self.located(call), code, call.parameters) for call in calls),
            overridden(*(Override("keywords", call.name, values=values, number=call.number) for call in calls)),
        ]

    def with_method(
        self, parts: Sequence[tuple[SeenModel, ModelPart]], name: str, *arguments: Scalar, **values: str
    ) -> list[Way | None]:
        """Return the ways to call a method of these modules once they are made. `values` are names from torch."""
        call = f"{name}({', '.join([*map(literal, arguments), *(f'{key}={code}' for key, code in values.items())])})"
        return [
            edited(call_method(self.sources.part_binding(model.made, part), call) for model, part in parts),
            overridden(
                *(Override("method", name, arguments, {**values}, model.number, part.path) for model, part in parts)
            ),
        ]

    def with_call(self, function: str, argument: Scalar) -> list[Way | None]:
        """Return the ways to call one of torch's functions as the program starts."""
        edit = after_imports(self.main_file, f"{function}({literal(argument)})", "torch")
        return [edited([edit]), overridden(Override("call", function, (argument,)))]

    def loops_over(self, loader: SeenLoader) -> Iterator[tuple[SourceFile, cst.For]]:
        """Yield the user's own `for` statement that takes the loader's batches, if there is one."""
        if loader.fetched_at and (file := self.sources.file(loader.fetched_at.file)):
            for loop in file.find(m.For()):
                if isinstance(loop, cst.For) and file.line(loop) <= loader.fetched_at.line <= file.line(loop.iter):
                    yield file, loop

    def mentions(self, pattern: m.BaseMatcherNode) -> Iterator[tuple[SourceFile, cst.CSTNode]]:
        """Search the files that hold the loop, the models' calls and their making."""
        of_models = ([*model.made, *(call.site for call in model.calls)] for model in self.survey.models)
        sites = [
            *self.survey.loop,
            *(each.made.site for each in self.survey.optimizers),
            *(site for sites in of_models for site in sites),
        ]
        return ((file, node) for file in self.sources.files(sites) for node in file.find(pattern))


def first_site(sites: Iterable[Site | None]) -> Site | None:
    return next(filter(None, sites), None)


def whole(model: SeenModel) -> tuple[SeenModel, ModelPart]:
    return model, ModelPart("", model.made)


def trainer_change(program: Program, promise: float, values: dict[str, Scalar], **options: object) -> Change:
    """Make a change to the settings of Hugging Face's Trainer, which builds the loaders and the optimizer itself."""
    assert program.trainer
    label = ", ".join(f"{name}={literal(value)}" for name, value in values.items())
    return Change(
        label=label,
        instruction=f"Set {label} in the TrainingArguments, or with the flag of that name.",
        ways=program.with_arguments([program.trainer], **values),
        promise=promise,
        site=program.trainer.site,
        **options,  # type: ignore[arg-type]
    )
