"""Looking at values changes nothing that the program can see, and stores none of them."""

import gzip
import struct

from programs import bare, record

# Most of these would give other bits, other counts or an error under one of torch's modes, or if variables were read.
DELICATE = """
import mmap, random, warnings, weakref, zlib
import numpy as np
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

heard = []
class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        heard.append(function.__name__)
        return function(*args, **(kwargs or {}))
class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        heard.append(str(function))
        return function(*args, **(kwargs or {}))
class Spy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        heard.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)
class Listening(nn.Module):
    def forward(self, x):
        with Functions(), Operators():
            return slowly(same(x * 2))
class Nosy(dict):
    def __iter__(self): heard.append("iterated"); return super().__iter__()
    def __len__(self): heard.append("measured"); return super().__len__()

def slowly(value):
    time.sleep(0.0002)
    return value
def settings(rate):
    given = locals()
    later = slowly(torch.rand(64))
    return sorted(given)

random.seed(0); np.random.seed(0)
encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
model, same = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 16)), nn.Identity()
optimizer = torch.optim.Adam(model.parameters())
compiled = torch.compile(lambda x: model(x).sin(), backend="eager")
for step in range(12):
    x = torch.randn(4, 12, 16)
    with torch.inference_mode():
        fast = encoder(x, src_key_padding_mask=torch.arange(12) >= torch.tensor([[12], [3], [5], [7]]))
    values = torch.linalg.svdvals(slowly(x[0]))
    doubled = Listening()(x)
    spied = same(slowly(x.as_subclass(Spy)))
    same(slowly(Nosy(ids=torch.ones(4, 9).long())))
    mapped = torch.vmap(lambda row: slowly(same(row.cos())))(x)
    with warnings.catch_warnings(action="ignore"):
        odd = [x[0].to_sparse(), x[0].to_sparse_csr(), x.to_mkldnn(), x.to("meta"), torch.nested.nested_tensor(list(x))]
        odd += [torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), x.cfloat().conj(), torch.empty(0, 9), x.bfloat16()]
        odd += [np.zeros(0), np.array([None] * 99), np.zeros(99, []), np.array(1.0)]
        traced = torch.jit.trace(lambda y: slowly(same(y + 1)), x, check_trace=False)
    for each in odd:
        same(slowly(each))
    shrunk = torch.ones(64, 64)
    shrunk.untyped_storage().resize_(0)
    same(slowly(shrunk))
    mapping = mmap.mmap(-1, 1 << 20)
    array = np.ndarray(1 << 18, np.float32, buffer=mapping)
    dangling = torch.from_numpy(array)
    mapping.close()
    slowly(dangling), slowly(array)
    lazy = same(slowly(torch._lazy_clone(x)))
    swapped = same(slowly(torch.ones(64)))
    torch.utils.swap_tensors(swapped, torch.zeros(64))
    gone = weakref.ref(same(slowly(torch.rand(4, 16))).untyped_storage())
    loss = checkpoint(model, x, use_reentrant=False).square().sum() + compiled(x).sum()
    loss.backward()
    optimizer.step()
    results = torch.cat([each.detach().flatten() for each in (fast, values, doubled, mapped, loss, model[0].weight)])
    print(zlib.crc32(results.numpy().tobytes()), zlib.crc32(torch.get_rng_state().numpy().tobytes()), random.random(),
          np.random.rand(), heard, settings(1), gone(), torch._C._is_cow_tensor(lazy), x._version,
          len(list(traced.graph.nodes())), dict(torch._dynamo.utils.counters["stats"]))
    heard.clear()
"""


def test_a_delicate_program_gives_the_same_bits_and_hears_nothing(tmp_path):
    run = record(tmp_path, DELICATE)
    twin = bare(run.script)
    assert (run.process.stdout, run.programs_stderr.strip()) == (twin.stdout, twin.stderr.strip())
    assert len(twin.stdout.splitlines()) == 12
    assert run.sql("SELECT steps FROM inspections") == [(2,)]
    assert (
        run.sql("SELECT count(*) > 0 FROM padding") == run.sql("SELECT count(*) > 0 FROM inspected_calls") == [(True,)]
    )


def test_a_mapped_file_is_not_paged_in(tmp_path):
    body = """
    import numpy as np, resource
    path = os.path.join(os.path.dirname(__file__), "features.bin")
    features, model = np.memmap(path, np.float32, "w+", shape=(1 << 20, 256)), mlp()
    for step in range(12):
        table = torch.from_numpy(features)
        time.sleep(0.001)
        model(table[:8, :4]).sum().backward()
    print(int(open("/proc/self/statm").read().split()[2]) * resource.getpagesize() >> 20)
    os.remove(path)
    """
    run = record(tmp_path, body)
    assert run.sql("SELECT steps FROM inspections") == [(2,)]
    assert int(run.process.stdout) < 400  # MiB of files, with torch's libraries


def test_no_value_is_stored(tmp_path):
    body = """
    import numpy as np
    TOKEN, NUMBER = int("7391" + "85246"), float("0.8125" + "732421875")
    def secrets():
        time.sleep(0.001)
        return np.arange(100) * NUMBER, TOKEN
    model = nn.Identity()
    for step in range(12):
        model(torch.tensor([[TOKEN] * 2 + [0] * 10, [TOKEN] * 4 + [0] * 8]))
        model(torch.tensor([[NUMBER] * 16] * 2))
        secrets()
        (torch.ones(1, requires_grad=True) * NUMBER).backward()
    """
    run = record(tmp_path, body)
    assert run.sql('SELECT "real" FROM padding WHERE step = 9 AND are_tokens') == [(6,)]
    assert run.sql("SELECT is_unchanging FROM inspected_calls WHERE callee = 'secrets'") == [(True,)]
    forms = b"739185246", b"0.8125732", struct.pack("q", 739185246), struct.pack("f", 0.8125732421875)
    for file in filter(lambda each: each.is_file(), run.folder.rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert not any(form in content for form in forms), file


def test_a_child_that_is_forked_during_it_and_an_error_in_it_are_as_without(tmp_path):
    body = """
    model = mlp()
    for step, (x,) in enumerate(batches(11)):
        if step == 8:
            if not (child := os.fork()):
                print(model(x).sum().item(), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
        model(x if step < 9 else x.T).sum().backward()
    """
    run = record(tmp_path, body, "--memory-steps", 0, status=1, fresh=True)
    twin = bare(run.script)
    assert run.process.stdout == twin.stdout != "" and twin.stderr.splitlines()[-1] in run.programs_stderr
    assert "stepscope/capture" not in run.programs_stderr
    assert run.sql("SELECT steps FROM inspections") == [(1,)]
