"""Logs what torch.compile has compiled, and where its graphs broke, each once."""

from stepscope.capture.log import Log
from stepscope.capture.torch_internals import compiler, features


class CompilationLog:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._logged: set[tuple[object, ...]] = set()

    def catch_up(self) -> None:
        if not features.COMPILATIONS.is_usable(self._log):
            return
        with self._log.guarding("record of compilations"):
            for kind, records in (("compilations", compiler.compilations()), ("graph_breaks", compiler.graph_breaks())):
                for record in set(records) - self._logged:
                    self._logged.add(record)
                    self._log.add((kind, record))
