"""Keeps the store where vLLM's ranks meet on their own address. torch's listens on every one."""

import socket
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

from torch._C._distributed_c10d import TCPStore
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import _rendezvous_handlers


class WorkerExtension:
    """An empty extension. Naming it makes each of vLLM's workers import this module."""


def _meet(
    url: str, timeout: timedelta = default_pg_timeout, **others: object
) -> Iterator[tuple[TCPStore, int, int]]:
    address = urlparse(url)
    query = dict(parse_qsl(address.query))
    rank, world_size = int(query["rank"]), int(query["world_size"])
    host, port = address.hostname or "", address.port or 0
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family).detach() if rank == 0 else None
    store = TCPStore(host, port, world_size, rank == 0, timeout, master_listen_fd=listener)
    yield store, rank, world_size


_rendezvous_handlers["tcp"] = _meet
