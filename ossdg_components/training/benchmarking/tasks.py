"""The training runs that make up a protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..._checks import check_choice
from ...data import PROTOCOLS, Protocol
from ...methods.registry import MethodSpec


@dataclass(frozen=True)
class Task:
    """One run: its source domains, and the domains on which it is tested."""

    name: str
    sources: tuple[str, ...]
    targets: tuple[str, ...]


def get_protocol(name: str, spec: MethodSpec) -> Protocol:
    """Return the protocol with the pairs of the method's setting."""
    check_choice("protocol", name, PROTOCOLS)
    protocol, method_class = PROTOCOLS[name], spec.method_class
    if method_class.needs_unknown and protocol.source_unknown == ():
        raise ValueError(f"{protocol.title} has no unknown source classes, which {spec.name} needs")
    if method_class.needs_target:
        return replace(protocol, pairs=protocol.adaptation_pairs or protocol.pairs)
    return protocol


def list_tasks(
    protocol: Protocol, domains: Sequence[str] | None, leave_one_out: bool, reads_target: bool
) -> list[Task]:
    """List the runs for the source ``domains``. With ``leave_one_out``, these are the targets."""
    choices = protocol.domains if leave_one_out else protocol.sources
    names = list(dict.fromkeys(protocol.domain(name) for name in domains or choices))
    for name in names:
        check_choice("sources", name, choices)
    if leave_one_out:
        return [
            Task(f"without-{name}", tuple(d for d in protocol.domains if d != name), (name,))
            for name in names
        ]
    if reads_target:
        return [Task(f"{s}-{t}", (s,), (t,)) for s in names for t in protocol.targets(s)]
    return [Task(name, (name,), protocol.targets(name)) for name in names]
