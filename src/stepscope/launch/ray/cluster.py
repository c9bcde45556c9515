"""Starts a Ray cluster on this machine, or connects to one, and leaves the process as it was."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stepscope.contract.errors import StepscopeError

_CONNECT_SECONDS = 5
# Ray's sockets lie about 70 bytes below its folder, and a socket's whole path may have only 103.
_LONGEST_TEMPORARY_PARENT = 12
_LOOPBACK_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise StepscopeError("Ray is not installed; install stepscope with its `ray` extra") from None
    return ray


@contextlib.contextmanager
def local_cluster(cpus: int | None = None) -> Iterator[str]:
    """Run a cluster that talks to loopback only, with this process as its driver, and yield its address."""
    ray = import_ray()
    if ray.is_initialized():
        raise StepscopeError("this process is already connected to Ray, so it cannot start a cluster")
    parent = tempfile.gettempdir()
    is_short = len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PARENT or not os.access("/tmp", os.W_OK)
    with (
        tempfile.TemporaryDirectory(None, "stepscope-", parent if is_short else "/tmp", True) as home,
        # Ray read the variable when it was imported, and would ask the system for its route to the internet.
        _replaced(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        _own_token(ray, Path(home, "token")),
        _as_driver(ray),
    ):
        # Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        with _environment(_LOOPBACK_ONLY | {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
            # Ray also asks a metadata address about any TPU that it finds.
            options = {"num_cpus": cpus, "resources": {"TPU": 0}, "include_dashboard": False, "_temp_dir": home}
            _init(ray, "local", "cannot start a local Ray cluster", **options)
        yield ray.get_runtime_context().gcs_address


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to Ray for the block. A connection that the process already has is used, and left open."""
    ray = import_ray()
    if ray.is_initialized():
        if address not in ("local", "auto", present := ray.get_runtime_context().gcs_address):
            raise StepscopeError(f"this process is already connected to Ray at {present}, so it cannot use {address}")
        yield
    elif address == "local":
        with local_cluster():
            yield
    else:
        address = (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address
        if address == "local":
            raise StepscopeError("RAY_ADDRESS is `local`, which names no running cluster; give `local` as the address")
        if address != "auto":
            _check_reachable(address)
        # By default Ray tries 20 times, which takes over ten minutes.
        patience = {"RAY_gcs_server_port_wait_time_s": "1"}
        with _as_driver(ray):
            with _environment({name: os.environ.get(name, value) for name, value in patience.items()}):
                _init(ray, address, f"cannot connect to Ray at {address}")
            yield


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at the address."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise StepscopeError(f"{address!r} is not an address of Ray; give HOST:PORT, ray://HOST:PORT, auto or local")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise StepscopeError(f"cannot connect to Ray at {address}: {getattr(error, 'strerror', '') or error}") from None


def _init(ray: Any, address: str, failure: str, **options: Any) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        raise StepscopeError(f"{failure}: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def _own_token(ray: Any, file: Path) -> Iterator[None]:
    """Give the cluster a token that this process's children find too. Ray remembers the last one that it read."""
    file.touch(mode=0o600)
    file.write_text(secrets.token_hex(32))
    loader = getattr(ray._raylet, "AuthenticationTokenLoader", None)
    forget = loader.instance().reset_cache if loader else lambda: None
    with _environment({"RAY_AUTH_TOKEN_PATH": str(file)}):
        forget()
        try:
            yield
        finally:
            forget()


@contextlib.contextmanager
def _as_driver(ray: Any) -> Iterator[None]:
    """Disconnect at the end of the block, and undo what `ray.init` does to the process."""
    worker, logger = ray._private.worker, logging.getLogger("ray")
    on_terminate, level = signal.getsignal(signal.SIGTERM), logger.level
    relay = worker.print_to_stdstream

    def relay_to_stderr(data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        relay(data | {"is_err": True}, *args, **kwargs)

    # Whatever its options, Ray prints the cluster's errors, such as a worker's death, on stdout.
    with _replaced(worker, "print_to_stdstream", relay_to_stderr):
        try:
            yield
        finally:
            ray.shutdown()
            logger.setLevel(level)
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
