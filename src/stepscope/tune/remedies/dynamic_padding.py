"""Pads each batch only to its longest sequence, by the tokenizer's setting or by cutting batches once they are made."""

import dataclasses
from collections.abc import Iterator
from statistics import fmean

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Override, SeenCall, SeenLoader
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, Insert, Rewrite, after_imports, argument_of, literal, set_arguments
from stepscope.tune.editing.source import Located
from stepscope.tune.measuring.schedule import Reshaping
from stepscope.tune.remedies.change import Change, Program, Way, edited, first_site, overridden

_LEAST_PADDING = 0.1
_CAUTION = (
    "Batches now differ in length, so code that joins their tokens, or counts on one length, must allow for that."
)
_PADS = m.Arg(~m.Name("False"), m.Name("padding") | m.Name("pad_to_max_length"))
_COLLATOR = m.Name(m.MatchRegex(r"DataCollator\w+"))
# A column goes only if every tensor has padding in it, so a target that is longer than its source stays whole.
# Only the last columns are cut, so it does nothing for padding on the left.
_CUTTER = '''\
class CutPadding:
    """Collates a batch, and cuts off the last columns if they hold only padding."""

    def __init__(self, padding, collate=None):
        self.padding, self.collate = padding, collate or torch.utils.data.default_collate
{more}
    def __call__(self, samples):
        batch = {batch}
        keys = {keys}
        used = [(batch[key] != self.padding[key]).any(0) for key in keys]
        length = max(int(columns.cumsum(0).argmax()) + 1 for columns in used)
        for key in keys:
            batch[key] = batch[key][:, :length].contiguous()
        return batch
'''
_KEEPS_THE_TOKENIZER = (
    '        self.tokenizer = getattr(collate, "tokenizer", None)  # Trainer saves it with the model.\n'
)


def changes(program: Program) -> Iterator[Change]:
    if any("max_new_tokens" not in each.settings for each in program.calls("generate")):
        return  # A limit on the whole length would leave room for more tokens.
    loader = max(program.survey.loaders, key=lambda each: each.batches, default=None)
    share = fmean(each.share for each in loader.padding) if loader and loader.padding else 0
    cut = _cut(program, loader) if loader and share >= _LEAST_PADDING else None
    # Sequences that a dataset pads one at a time have no batch yet, and could no longer be stacked.
    calls = [
        each
        for each in program.calls("tokenize")
        if each.calls_in_loop and (each.most_items or not share)
        if each.settings.get("padding") == "max_length" or each.settings.get("pad_to_max_length")
    ]
    longest = (Override("keywords", "tokenize", values={"padding": "longest"}, number=each.number) for each in calls)
    setting = edited(_to_the_longest(at) for each in calls for at in _settings_of(program, each))
    if calls or cut:
        yield Change(
            label="dynamic padding",
            instruction='Pad in the collator, with padding="longest".',
            ways=[setting, cut, overridden(*longest) if calls else None],
            promise=max(program.found(Switch.DYNAMIC_PADDING), 0.8 * share or 0.3),
            site=first_site(
                each.site for each in (*calls, *program.calls("trainer"), *([loader.made] if loader else ()))
            ),
            caution=_CAUTION,
            reshaping=Reshaping(() if program.trains else _results(program)),
        )


def _settings_of(program: Program, call: SeenCall) -> list[Located | None]:
    """Find the call that asks for the padding: the tokenizer's own, or the making of a collator that calls it."""
    if (at := program.sources.call_at(call.site)) and any(m.matches(each, _PADS) for each in at.call.args):
        return [at]
    padding = program.mentions(m.Call(args=[m.ZeroOrMore(), _PADS, m.ZeroOrMore()]))
    found = [Located(file, cst.ensure_type(node, cst.Call)) for file, node in padding]
    # Samples that were padded before would keep their length.
    are_collators = all(m.matches(each.call.func, _COLLATOR | m.Attribute(attr=_COLLATOR)) for each in found)
    return [*found] if found and are_collators else [None]


def _to_the_longest(at: Located | None) -> Edit | None:
    values: dict[str, str | None] = {"padding": '"longest"'}
    if at and argument_of(at.call, "pad_to_max_length"):
        values["pad_to_max_length"] = None
        if argument_of(at.call, "max_length") and not argument_of(at.call, "truncation"):
            values["truncation"] = "True"  # A `max_length` implies this only while `padding` is not given.
    return set_arguments(at, values)


def _cut(program: Program, loader: SeenLoader) -> Way | None:
    """Wrap the collator. This serves wherever the samples were padded: ahead of time, in a cache or in a worker."""
    values = max(loader.padding, key=lambda each: each.share).values
    padding = f"{{{', '.join(f'{literal(key)}: {value}' for key, value in values)}}}"
    is_mapping, trainer = isinstance(values[0][0], str), None if loader.made.is_direct else program.calls("trainer")
    if trainer:
        edit = _in_trainer(program, trainer[0], padding)
    else:
        edit = _around(program.located(loader.made), "collate_fn", loader.made, padding, "")
    cutter = _CUTTER.format(
        more=_KEEPS_THE_TOKENIZER if trainer else "",
        batch="self.collate(samples)" if is_mapping else "list(self.collate(samples))",
        keys="[key for key in self.padding if key in batch]" if is_mapping else "list(self.padding)",
    )
    if not edit or edit.file.find(m.Name("CutPadding")):
        return None
    return edited([edit, after_imports(edit.file, cutter, "torch")])


def _in_trainer(program: Program, made: SeenCall, padding: str) -> Edit | None:
    if made.site and (trainer := program.sources.binding([made.site])):
        collator = f"{trainer.name}.data_collator"
        return Insert(trainer.file, trainer.statement, code=f"{collator} = CutPadding({padding}, {collator})")
    # Which collator it takes by itself depends on its class and its other arguments.
    default = "transformers.default_data_collator" if made.settings.get("stacks_samples") else None
    return _around(program.located(made), "data_collator", made, padding, default)


def _around(at: Located | None, name: str, made: SeenCall, padding: str, default: str | None) -> Edit | None:
    """Wrap the collator that a call is given, or else `default`, which is empty for torch's own."""
    if not at:
        return None
    if given := argument_of(at.call, name, made.parameters):
        cutter = cst.ensure_type(cst.parse_expression(f"CutPadding({padding})"), cst.Call)
        return Rewrite(at.file, given.value, rewrite=lambda old: cutter.with_changes(args=[*cutter.args, cst.Arg(old)]))
    if default is None or any(each.star for each in at.call.args):
        return None
    edit = set_arguments(at, {name: f"CutPadding({', '.join(filter(None, (padding, default)))})"})
    return edit and dataclasses.replace(edit, imports=("transformers",) if default else ())


def _results(program: Program) -> tuple[str, ...]:
    """Name the results of the innermost loop around a step."""
    for site in reversed(program.survey.loop):
        if (file := program.sources.file(site.file)) and (loop := file.flow.loop_around(site.line)):
            return file.flow.results_of(loop)
    return ()
