"""Builds a run folder on the driver from what Ray Train's workers send."""

import shutil
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from stepscope.capture.process.log import tell_user
from stepscope.contract import layout
from stepscope.launch.ray.cluster import first_line
from stepscope.launch.ray.mirror import FileChange, Sender

_WAITING_CHANGES = 32  # beyond these, workers' senders wait, and the data stays on their disks
_DRAIN_SECONDS = 120


class Inbox:
    """Receives the workers' files. They put `(sender, change)` into `queue`, and are never told where the run is."""

    def __init__(self, ray: Any, run: Path) -> None:
        from ray.util.queue import Queue
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # The queue lives beside the driver, so that the loss of a worker's node does not take it along.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self.queue = Queue(_WAITING_CHANGES, {"num_cpus": 0, "scheduling_strategy": here})
        self.earlier_attempts: set[Path] = set()
        self._run = run
        self._folders: dict[Sender, Path] = {}
        self._latest: list[Sender] = []
        self._attempts = Counter[int]()
        self._has_stopped = False
        self._receiver = threading.Thread(target=self._keep_receiving, name="stepscope", daemon=True)
        self._receiver.start()

    def close(self) -> None:
        """Take in all that has been sent, and shut the queue down."""
        try:
            self.queue.put(None, timeout=_DRAIN_SECONDS)
            self._receiver.join(_DRAIN_SECONDS)
        except Exception:
            # A receiver that fails shuts the queue down, at any moment, and has told the user why.
            if not self._has_stopped:
                raise
        finally:
            self._has_stopped = True
            self.queue.shutdown(force=True)

    def _keep_receiving(self) -> None:
        try:
            while message := self.queue.get():
                self._take(*message)
        except Exception as error:
            self._has_stopped = True
            tell_user(f"nothing more is saved in {self._run} ({first_line(error)}). The program goes on.")
            # Senders then fail instead of waiting, and keep what they have.
            self.queue.shutdown(force=True)

    def _take(self, sender: Sender, change: FileChange) -> None:
        if sender not in self._folders:
            self._admit(sender)
        change.apply(self._folders[sender])

    def _admit(self, new: Sender) -> None:
        for old in [each for each in self._latest if each.rank == new.rank or each.world_size != new.world_size]:
            self._set_aside(old)
        is_taken = any(each.process == new.process for each in self._folders)
        folder = self._run / layout.PROCESSES / (f"{new.process}-{new.identity}" if is_taken else new.process)
        folder.mkdir()
        self._folders[new] = folder
        self._latest.append(new)

    def _set_aside(self, old: Sender) -> None:
        """Move a restarted worker's folder to an earlier attempt, or it and its successor would be the same rank."""
        self._latest.remove(old)
        self._attempts[old.rank] += 1
        attempt = self._run / f"{layout.ATTEMPT_PREFIX}{self._attempts[old.rank]}"
        (attempt / layout.PROCESSES).mkdir(parents=True, exist_ok=True)
        shutil.copy(self._run / layout.MANIFEST, attempt)
        self._folders[old] = self._folders[old].rename(attempt / layout.PROCESSES / self._folders[old].name)
        self.earlier_attempts.add(attempt)
