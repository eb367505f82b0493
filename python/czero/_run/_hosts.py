"""Which slots of which hosts a job gets. A slot is a GPU's index, or without GPUs a rank."""

import re
from pathlib import Path

from czero.errors import ConfigError

Hosts = dict[str, list[int]]


def read_hostfile(path: Path) -> Hosts:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot read the host file: {error}; give --hostfile a file in UTF-8"
        ) from None
    hosts: Hosts = {}
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        found = re.match(r"([^-\s]\S*)\s+slots=(\d+)(?=$|[\s#])", line)
        if found is None:
            raise ConfigError(f'{path}:{number} is "{line}"; write a line as "worker-0 slots=4"')
        if found[1] in hosts:
            raise ConfigError(f"{path}:{number} names {found[1]} again; give each host one line")
        hosts[found[1]] = list(range(int(found[2])))
    return hosts


def _parse_filter(hosts: Hosts, text: str) -> dict[str, set[int]]:
    named: dict[str, set[int]] = {}
    for entry in text.split("@"):
        found = re.fullmatch(r"([^:]+)(?::(\d+(?:,\d+)*))?", entry)
        if found is None:
            raise ConfigError(f'"{text}" names no slots; write them as "worker-0@worker-1:0,2"')
        name = found[1]
        if name not in hosts:
            raise ConfigError(f'there is no host "{name}"; choose from {", ".join(hosts)}')
        slots = set(map(int, found[2].split(",")) if found[2] else hosts[name])
        if absent := slots.difference(hosts[name]):
            raise ConfigError(f"{name} has no slot {min(absent)}; choose from {hosts[name]}")
        named.setdefault(name, set()).update(slots)
    return named


def apply_filter(hosts: Hosts, text: str, keep: bool) -> Hosts:
    """Keeps or drops the slots that --include or --exclude names."""
    named = _parse_filter(hosts, text)
    return {
        name: [slot for slot in slots if (slot in named.get(name, ())) == keep]
        for name, slots in hosts.items()
    }


def apply_counts(hosts: Hosts, n_nodes: int, n_slots: int) -> Hosts:
    """The first so many of each, if that is above 0. `n_slots` wins over the host file."""
    if n_nodes > len(hosts):
        raise ConfigError(
            f"--num_nodes is {n_nodes}, but the hosts are {', '.join(hosts)}; list them all in "
            "--hostfile"
        )
    names = list(hosts)[:n_nodes] if n_nodes > 0 else list(hosts)
    return {name: list(range(n_slots)) if n_slots > 0 else hosts[name] for name in names}
