"""Records a Ray Train worker as `stepscope run` would, and sends its folder to the driver as it grows."""

import shutil
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from stepscope.capture import current
from stepscope.capture.process.log import tell_user
from stepscope.capture.process.signals import start_thread
from stepscope.launch.ray.cluster import first_line, import_ray
from stepscope.launch.ray.mirror import Mirror, Sender

_PERIOD_SECONDS = 1.0
_ROUNDS_A_SECOND = 200  # of all ranks together, since one actor and one thread take them in
_LAST_ROUND_SECONDS = 120
_LOG_DELAY_SECONDS = 0.6


class WorkerRecording:
    """One worker's recording. Make it and finish it on the thread that trains."""

    def __init__(self, queue: Any, window: dict[str, float]) -> None:
        import stepscope.capture.torch_internals  # noqa: F401
        from stepscope.capture.runtime import Runtime

        context = import_ray().train.get_context()
        rank, world_size = context.get_world_rank(), context.get_world_size()
        self._queue = queue
        self._period = max(_PERIOD_SECONDS, world_size / _ROUNDS_A_SECOND)
        self._stopping, self._has_stopped = threading.Event(), threading.Event()
        self._is_delivered = False
        self._scratch: Path | None = None
        if current.watch is None:  # otherwise a `stepscope run` around the cluster is recording already
            self._scratch = Path(tempfile.mkdtemp(prefix="stepscope-"))
            Runtime(str(self._scratch), {"launcher_pid": None, "window": window})
        if Runtime.active is None or current.watch is None:
            raise RuntimeError("the recording did not start")
        self._runtime, self._watch = Runtime.active, current.watch
        self._watch.recorder.log.add(("facts", {"rank": rank, "world_size": world_size}))
        self._watch.recorder.start()
        self._folder = Path(self._watch.recorder.log.folder)
        self._sender = Sender(uuid.uuid4().hex, self._folder.name, rank, world_size)
        start_thread(self._keep_sending)

    def finish(self, error: BaseException | None) -> None:
        self._runtime.close(error)
        self._stopping.set()
        if error and self._sender.world_size > 1:
            # Ray kills the other ranks once it hears of this, and where they are now is worth knowing.
            time.sleep(self._period + _LOG_DELAY_SECONDS)
        self._has_stopped.wait(_LAST_ROUND_SECONDS)
        if not self._is_delivered:
            tell_user(f"the driver lacks the end of rank {self._sender.rank}'s recording, which is in {self._folder}")
        elif self._scratch:
            self._watch.recorder.log.close()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _keep_sending(self) -> None:
        mirror, is_last = Mirror(self._folder), False
        try:
            while True:
                for change in mirror.changes():
                    self._queue.put((self._sender, change))
                if is_last:
                    break
                is_last = self._stopping.wait(self._period)
            self._is_delivered = True
        except Exception as error:
            tell_user(f"rank {self._sender.rank} cannot reach the driver ({first_line(error)}). The program goes on.")
        finally:
            self._has_stopped.set()
