"""A program with all that could upset a callback in every thread. It stalls at steps 30 and 60."""

THREADS = 100  # more than there are rings
PROGRAM = f"""
import hashlib, threading

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 80
    def __getitem__(self, index):
        if index == 60:
            time.sleep(3 * STALL)  # worker
        return (torch.full((4,), index / 80).tan(),)

def each_step(step):
    if step == 30:
        for _ in range({THREADS}):
            (thread := threading.Thread(target=torch.ones(1).erf)).start()
            thread.join()
        handed_on = torch.profiler.record_function("ends on another thread")
        handed_on.__enter__()
        (thread := threading.Thread(target=handed_on.__exit__, args=(None, None, None))).start()
        thread.join()
        if not (child := os.fork()):
            torch.ones(1).lgamma()
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        time.sleep(STALL)

model = train(80, each_step, loader=DataLoader(Samples(), num_workers=1, multiprocessing_context="fork"))
print(hashlib.sha256(model[0].weight.detach().numpy().tobytes()).hexdigest())
"""
