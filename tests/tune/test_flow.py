"""What the source shows of the uses of a model's output, and of a loop's results."""

import ast
from textwrap import dedent

import pytest

from stepscope.contract.trials import Site
from stepscope.tune.editing.flow import Flow


@pytest.mark.parametrize(
    ("source", "is_narrowed"),
    [
        ("p = model(x).logits[:, -1]", True),
        ("p = model(x)[0][0, -1, :].softmax(0)", True),
        ("p = model(x)['logits'][..., -1:, :]", True),
        ("p = model(x).logits[0][-1]", True),
        ("out = model(x)\ncache, p = out.past_key_values, out.logits[:, -1, ids]", True),
        ("h = model(x, output_hidden_states=True).hidden_states[-1]", True),
        ("z = model(x).logits\nz = z[:, -1] / 2\np = z.softmax(1)", True),
        ("p = model(x).logits[..., -1]", False),  # This is the last word, at every position.
        ("p = model(x).logits[-1]", False),
        ("p = model(x).logits[:, -2:]", False),
        ("p = model(x).logits[:, :-1]", False),
        ("p = model(x).logits[rows, lengths - 1]", False),
        ("z = model(x).logits\np, n = z[:, -1], z.shape[1]", False),
        ("z = model(x).logits\nif a:\n    z = z[:, -1]\nf(z)", False),
        ("for x in y:\n    z = model(x).logits\n    if a:\n        break\n    z = z[:, -1]\nf(z)", False),
        ("out = model(x)\np = out.logits[:, -1]\nsave(out)", False),
        ("def f():\n    return model(x).logits", False),
        ("self.out = model(x)", False),
    ],
)
def test_logits_are_dropped_only_if_every_use_takes_the_last_position(source, is_narrowed):
    (call,) = (each for each in ast.walk(ast.parse(source)) if getattr(getattr(each, "func", 0), "id", 0) == "model")
    site = Site("", call.lineno, call.end_lineno, call.end_col_offset)
    assert Flow(source.encode()).reads_only_the_last_logits(site) is is_narrowed


def loop_of(body, after=""):
    flow = Flow(f"for i, x in enumerate(batches):\n    y = model(x)\n    {body}\n{dedent(after)}".encode())
    return flow, flow.loop_around(1)


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("kept.append(y); total += len(y)", ("kept", "total")),
        ("self.scores[name].extend(y); table[i] = y", ("self.scores", "table")),
        ("if y > best: best = y", ("best",)),
        ("row = []; row.append(y); row[0] = 1; kept += [z for z in row]", ("kept",)),
        ("kept.append(y); bar.set_postfix(n=i)", ("kept",)),
        ("kept.append(y); file.write(y[0])", ()),
        ("kept.append(y); print(y[0])", ()),
        ("kept.append(y)\n    if i == 100: break", ()),
    ],
)
def test_a_loops_results_are_named_unless_some_leave_it_another_way(body, names):
    flow, loop = loop_of(body)
    assert flow.results_of(loop) == names


@pytest.mark.parametrize(
    ("body", "after", "counts"),
    [
        ("kept.append(y)", "torch.cat(kept)", False),
        ("kept.extend(y)", "zip(names, kept)", False),
        ("for z in y: pass\n    for z in y:\n        kept.append(z)", "zip(names, kept)", False),
        ("hits += y", "tqdm(total=len(batches))", False),
        ("kept.append(y)", "zip(names, kept)", True),
        ("kept.append(y)", "torch.stack(kept)", True),
        ("hits += y", "hits / len(batches)", True),
        ("hits += y", "hits / len(self.test_loader)", True),
    ],
)
def test_a_program_that_takes_a_batch_for_a_sample_is_seen(body, after, counts):
    flow, loop = loop_of(body, after)
    assert flow.counts_passes(loop) is counts
