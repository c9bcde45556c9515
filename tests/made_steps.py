"""Made-up GPU traces, written as a program would run: each call takes its turn on the host. Times are microseconds."""

from itertools import count

from reading import made_traces as made

US = 1000
LATENCY = 5  # from the end of a launch to the start of its kernel


class Timeline:
    def __init__(self):
        self.events, self.now, self.busy_until, self._links, self._step = [], 0, {}, count(1), (0, 0)

    def host(self, length, name=None):
        """Python, or with a name an operator that launches nothing."""
        self.events += [made.op(name, self.now, length)] * bool(name)
        self.now += length

    def load(self, length):
        self.events.append(
            made.annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", self.now, length)
        )
        self.now += length

    def launch(self, name, host, device, kernel="gemm", stream=7, after=0, blocks=False, **args):
        """Returns when the kernel ends."""
        link, called = next(self._links), self.now + host - 2
        start = max(called + 2 + LATENCY, self.busy_until.get(stream, 0), after)
        self.busy_until[stream] = start + device
        returned = start + device if blocks else called + 2
        self.events += [
            made.op(name, self.now, returned - self.now, **args),
            made.call(called, returned - called, link),
        ]
        self.events.append(made.kernel(start, device, link, kernel, stream))
        self.now = returned
        return start + device

    def copy(self, name, device, direction="DtoH (Device -> Pageable)", size=4):
        """A copy that blocks."""
        link, start = next(self._links), max(self.now + LATENCY, self.busy_until.get(7, 0))
        self.busy_until[7] = end = start + device
        self.events += [
            made.op(name, self.now, end - self.now),
            made.call(self.now, end - self.now, link, "cudaMemcpyAsync"),
        ]
        self.events.append(made.kernel(start, device, link, f"Memcpy {direction}", category="gpu_memcpy"))
        self.events[-1]["args"]["bytes"] = size
        self.now = end

    def synchronize(self):
        end = max(self.now + 3, *self.busy_until.values())
        self.events.append(made.call(self.now, end - self.now, next(self._links), "cudaDeviceSynchronize"))
        self.now = end

    def cuda(self, name, until=0, **named):
        """A call that takes 2, or returns at the time `until`. `named` adds a sync record. Returns its correlation."""
        link, end = next(self._links), max(self.now + 2, until)
        self.events.append(made.call(self.now, end - self.now, link, name))
        self.events += [made.sync_record(self.now, end - self.now, link, **named)] if named else []
        self.now = end
        return link

    def backward(self):
        """Just enough of one to make a training step."""
        self.host(1, "autograd::engine::evaluate_function: SumBackward0")

    def end_step(self):
        number, start = self._step
        self.events.append(made.annotation(f"ProfilerStep#{number}", start, self.now - start))
        self._step = number + 1, self.now


def trace_of(step, steps=5):
    timeline = Timeline()
    for _ in range(steps):
        step(timeline)
        timeline.end_step()
    return timeline.events


def profile_of(folder, step, steps=5, **metadata):
    return made.load(folder, trace_of(step, steps), **metadata)
