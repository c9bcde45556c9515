"""No secret of a command line or a label is stored or shown, and what is harmless stays."""

import json
import random
import shlex
import shutil
import string
import sys

import pytest
import torch

import stepscope
import support
from bad_input.commands import ask_everything
from bad_input.samples import sample
from bad_input.test_labels_and_secrets import unpacked
from programs import record, write
from reading.made_traces import select
from reading.terminal import command, refusal
from stepscope.compat.ray import training
from stepscope.contract.redaction import redact_command, redact_text
from stepscope.launch.scrubbing import scrub
from stepscope.store import cache

FAKE = "fakefake"  # a plain word, which only its place gives away
SIGNED = f"https://me:{FAKE}@files.invalid/set/part.tar?X-Amz-Signature={FAKE}&n=1"

# Wherever {} stands, even a word or a number is a secret.
TELLING = [
    *("--hf-token {}", "--api-key={}", "--password {}", "--db_pass {}", "--clientSecret {}", "--pin={}", "--pw {}"),
    *("--api-keys first {}", "--password -{}", "--password={}=b", "--token={},{}", "-password {}", "-token={}"),
    *("+env.HF_TOKEN={}", "++trainer.logger.api_key={}", "env.other={}", "--set db.password={}", "--set=a.key={}"),
    *("--opts DB.PASSWORD {}", "configure set aws_secret_access_key {}", "wandb login {}", "login --relogin {}"),
    *("env 'AUTH=Bearer {}'", "env ANY={}", "env a=1 b={}", "-e K={}", "-e k={}", "--env k={}", "--export=ALL,C={}"),
    *("-p{}", "-p {}", "-a {}", "-u me:{}", "--user me:{}", "-H 'Authorization: Bearer {}'", "-Ddb.password={}"),
    *("postgres://u:{}@host", "--db=postgres://u:a/b@{}@host/db", "db=redis://:{}@host:1", "https://{}@host/a.git"),
    *("--data https://host/a.tar?sig={}", "https://host/a?{}", "https://host/#{}", "me:{}@host", "'Server=a;Pwd={}'"),
    *("""--config '{{"a": "{}"}}'""", """'--config={{"a":["{}"]}}'""", "--extra '--token {}'", "ssh host 'run {}'"),
    *("""python -c 'connect("{}")'""", "sh -c 'A={} train'", "bash -lc 'cd a && train --token {}; true'"),
    *("sh -c 'echo {} | login'", "sh -c 'login <<< {}'", """sh -c 'a "{}'""", "sh -c 'export a={}'"),
    """sh -c "sh -c 'train --token {}'" """,
]
# Nothing says what stands here, so only a number is harmless.
SILENT = ["--lr 1 {}", "--name {}", "--db={}", "name={}", "-n {}", "-n{}", "--lr 1 a,{}", "{}==", "--model=a {}"]
# Here only a secret's own looks give it away.
DISGUISED = ["--to https://host/hook/{}", "--model {}", "--out runs/{}"]
HARMLESS = [
    *("--lr 3e-4", "--epochs=10", "--bias -0.5", "--compile", "--amp true", "-n 4", "-j8", "-np 2", "optimizer=AdamW"),
    *("--data /data/sets/train-00001.parquet", "--out ~/runs/a", "--model meta-llama/Llama-3.1-8B", "model.depth=12"),
    *("--max-tokens 512", "--tokenizer gpt2", "--device cuda:0", "--sizes 1,2,3", "--from s3://bucket/set", "fit"),
    *("--rdzv-endpoint 10.0.0.1:29500", "--rdzv_backend=c10d", "--use-auth-token --seed 1", "-c configs/base.yaml"),
]
LABELS = [
    *("get https://u:{}@host/a", "postgres://u:a/b@{}@host", "s3://b/k?X-Amz-Signature={}&a=1", "https://host/a?{}"),
    *("GET /a?sig={}", "u:{}@db.invalid", "https://host/#access_token={}", "Authorization: Bearer {}", "HF_TOKEN={} a"),
    *("run --hf-token {}", "run --api-key={}", "['--password', '{}']", '{{"WANDB_API_KEY": "{}"}}', 'f(password="{}")'),
]


def generated_key(chance):
    alphabet = chance.choice([string.hexdigits[:16], string.ascii_letters + string.digits, string.ascii_lowercase])
    return chance.choice(["", "fake_", "fake-"]) + "".join(chance.choices(alphabet, k=chance.randint(24, 64)))


@pytest.mark.parametrize("seed", range(5))
def test_a_secret_is_dropped_wherever_it_stands(seed):
    chance = random.Random(seed)
    for form in (TELLING + SILENT + DISGUISED) * 10:
        secret = generated_key(chance)
        if form in TELLING:
            secret = chance.choice([secret, FAKE, str(chance.randrange(700_000, 800_000))])
        elif form in SILENT:
            secret = chance.choice([secret, FAKE, "Hunter2", "open-sesame", "open.sesame", "me:1234", "1234-5678"])
        before, after = (" ".join(chance.sample(HARMLESS, chance.randrange(3))) for _ in range(2))
        words = shlex.split(f"python train.py {before} {form.format(secret, secret)} {after}")
        redacted = redact_command(words)
        assert secret not in str(redacted), words
        assert len(redacted) == len(words) and redacted[:2] == words[:2]
        assert redact_command(redacted) == redacted, words


@pytest.mark.parametrize(
    "start", ["/opt/py3.12/bin/python -u a_b.py", "python 'my work/a.py'", "python -m torch.distributed.run a.py"]
)
def test_what_is_plainly_harmless_is_kept(start):
    chance = random.Random(0)
    for _ in range(50):
        words = shlex.split(" ".join([start, *chance.sample(HARMLESS, 8)]))
        assert redact_command(words) == words


def test_names_stay_where_values_go():
    given = f"env A={FAKE} python a.py --hf-token {FAKE} --lr 1 +env.B={FAKE} --db postgres://u:{FAKE}@host/db?a={FAKE}"
    kept = "env A=... python a.py --hf-token ... --lr 1 +env.B=... --db postgres://...@host/db?..."
    assert redact_command(given.split()) == kept.split()


@pytest.mark.parametrize("form", LABELS)
def test_a_label_loses_its_secret_in_the_tables_and_in_the_record(form, tmp_path):
    label, log = form.format(FAKE), tmp_path / "watch.jsonl"
    assert FAKE not in redact_text(label)
    log.write_text(json.dumps(["é", label, 1]) + "\n")
    scrub(tmp_path)
    before, scrubbed, after = json.loads(log.read_text())
    assert FAKE not in scrubbed and (before, redact_text(scrubbed), after) == ("é", redact_text(label), 1)


@pytest.mark.parametrize(
    "label",
    [
        *("aten::mm", "my::secret", "secret::f<a ? b : c>", "token=5", "max_tokens=512", "sort(key=len)", "q@k.T"),
        *("hf://datasets/org/name@main", "https://host:80/a", "C:/me@work/a.py", "step:3@rank0", "is it done?"),
        "val:mAP@0.5",
    ],
)
def test_other_labels_are_left_alone(label):
    assert redact_text(label) == label


def test_scrubbing_leaves_any_json_whole_and_at_its_length(tmp_path):
    chance, log = random.Random(0), tmp_path / "watch.jsonl"
    pieces = [*"\"'\\\n\t /:@?=,]}éu\x01", "a://", "h.b", "password", "--token", "Bearer ", '": "']
    rows = [["".join(chance.choices(pieces, k=chance.randrange(14))) for _ in range(3)] for _ in range(30_000)]
    given = "".join(json.dumps(row, ensure_ascii=chance.random() < 0.5) + "\n" for row in rows).encode()
    log.write_bytes(given)
    scrub(tmp_path)
    assert log.read_bytes() != given and log.stat().st_size == len(given) > 1 << 20
    assert [len(json.loads(line)) for line in log.read_bytes().splitlines()] == [3] * len(rows)
    assert all(len(json.loads(redact_text(json.dumps(row)))) == 3 for row in rows)


def test_a_command_reaches_neither_the_folder_nor_its_name_nor_the_terminal(tmp_path, private_runs):
    script = write(tmp_path, "import sys; open(sys.argv[1], 'w').write(repr(sys.argv[2:]))", prelude="")
    words = [word for form in TELLING for word in shlex.split(f"--lr 1 {form.format(FAKE, FAKE)}")]
    program = "env", f"A={FAKE}.py", sys.executable, script, tmp_path / "seen"
    finished = support.stepscope("run", "--", *program, *words)
    assert finished.returncode == 0 and (tmp_path / "seen").read_text() == repr(words)
    (run,) = private_runs.iterdir()
    assert run.name.startswith("program-") and "--hf-token ... --lr 1" in unpacked(run)
    assert (run / "report.html").exists() and FAKE not in unpacked(run) + finished.stderr


def test_the_command_of_a_ray_driver_is_redacted_too(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--hf-token", FAKE])
    run = training._new_run(tmp_path / "run", False, {})
    assert json.loads((run / "run.json").read_text())["command"] == ["python", "train.py", "--hf-token", "..."]


@pytest.mark.parametrize(
    "words", [["run", "--", f"A={FAKE}"], ["run", f"A={FAKE}"], ["run", f"--api-key={FAKE}", "a"], ["ops", SIGNED]]
)
def test_an_error_repeats_no_secret(words):
    assert FAKE not in refusal(*words)


def test_a_jobs_labels_values_and_quoted_source_are_redacted(tmp_path):
    body = f"""
        import stepscope
        model, url = mlp(), {SIGNED!r}
        for (x,) in batches(14):
            with torch.profiler.record_function("get " + url), stepscope.annotate("é " + url, url, "--token", "{FAKE}"):
                model(x).sum().backward()
            stepscope.counter(url, 1, domain=url)
            time.sleep(0.02), "as slow as {SIGNED}"  # {FAKE}
    """
    run = record(tmp_path, body, report=True, fresh=True)
    assert list(run.folder.glob("processes/*/*.trace.json.gz"))
    assert FAKE not in unpacked(run.folder) + run.process.stderr
    url = "https://...@files.invalid/set/part.tar?..."
    assert f"as slow as {url}" in (run.folder / "report.html").read_text()
    assert run.sql("SELECT name, count(*) FROM annotations GROUP BY 1") == [(f"é {url}", 14)]
    assert run.sql("SELECT count(*) FROM events WHERE name LIKE 'get https%'") == [(3,)]
    assert not {"truncated", "window_unreadable"} & set(run.warnings)


def test_a_profiles_folder_is_scrubbed_when_it_stops(tmp_path):
    with stepscope.profile(tmp_path / "run") as profile, stepscope.annotate(SIGNED, SIGNED):
        torch.ops.profiler._record_function_exit(torch.ops.profiler._record_function_enter_new(SIGNED))
    written = unpacked(tmp_path / "run")
    assert "files.invalid" in written and FAKE not in written
    assert select(profile.load(), "SELECT count(*) FROM annotations") == [(1,)]


@pytest.mark.filterwarnings("ignore:A value of the counter")
def test_the_secrets_of_labels_and_values_never_reach_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("stepscope.api.recording.scrub", lambda process: None)  # as after a kill
    collectors = stepscope.Operators(), stepscope.ExecutionGraph()
    with stepscope.profile(tmp_path / "run", collectors=collectors) as profile:
        with stepscope.annotate(f"é {SIGNED}", SIGNED, "--token", FAKE, [[SIGNED]], 1, domain=SIGNED):
            stepscope.mark(SIGNED, ("--password", FAKE))
        with torch.profiler.record_function(f"get {SIGNED}") as users:
            stepscope.counter(SIGNED, "no number", domain=SIGNED)
    assert FAKE not in unpacked(tmp_path / "run") and users.name == f"get {SIGNED}"
    url = "https://...@files.invalid/set/part.tar?..."
    assert select(profile.load(), "SELECT name FROM events ORDER BY 1") == [(f"get {url}",), (f"é {url}",)]
    ((values,),) = select(profile.load(), "SELECT arguments FROM annotations WHERE name LIKE 'é%'")
    assert json.loads(values) == [url, "--token", "...", [[url]], 1]


@pytest.mark.parametrize("kind", ["kineto", "nsight", "nvprof", "mxnet", "snapshot"])
def test_a_signed_url_in_another_tools_capture_reaches_no_output(kind, tmp_path, monkeypatch):
    (outputs := tmp_path / "out").mkdir()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(outputs / "cache"))
    source = sample(kind, tmp_path, f"get {SIGNED}")
    printed = ask_everything(source, outputs)
    assert command("report", source, "-o", outputs / "shared.html", "--share").status == 0
    assert command("diff", source, source, "--report", outputs / "diff.html", "--share").status == 0
    written = unpacked(outputs)
    assert "files.invalid" in written and FAKE not in written + str(printed)
    assert "files.invalid" not in (outputs / "shared.html").read_text() + (outputs / "diff.html").read_text()


def test_a_run_of_an_earlier_release_opens_whole_without_its_secrets(tmp_path):
    run = shutil.copytree(support.ROOT / "tests" / "released" / "format-1" / "two_ranks", tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text()) | {"command": ["python", "a.py", "--db-pass", FAKE, SIGNED]}
    (run / "run.json").write_text(json.dumps(manifest))
    (outputs := tmp_path / "out").mkdir()
    printed = ask_everything(run, outputs, turn=1)
    assert "a.py --db-pass ..." in (outputs / "page.html").read_text()
    assert FAKE not in unpacked(outputs) + str(printed)
    assert select(stepscope.load(run), "SELECT count(*) FROM steps") == [(160,)]
