"""Matching a teacher's tensors with its student's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ._modules import unwrap
from ._torch_compat import get_buffer_table, get_child_table, get_parameter_table

BufferPolicy = Literal["copy", "average", "own"]

# These can change while a tensor keeps its identity.
_ATTRIBUTE_GETTERS = [attrgetter(name) for name in ("dtype", "device", "shape")]
_RUNNING_STATISTICS = ("running_mean", "running_var")


class TensorPairs(NamedTuple):
    teacher_tensors: list[Tensor]
    student_tensors: list[Tensor]

    def append(self, teacher_tensor: Tensor, student_tensor: Tensor) -> None:
        self.teacher_tensors.append(teacher_tensor)
        self.student_tensors.append(student_tensor)


def is_sharded(tensor: Tensor) -> bool:
    """Return whether it is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "to_local")


def create_pairs() -> TensorPairs:
    return TensorPairs([], [])


@dataclass(frozen=True, eq=False)
class PairGroups:
    """Every tensor pair, grouped by how an update treats it."""

    full_precision: TensorPairs = field(default_factory=create_pairs)
    half_precision: TensorPairs = field(default_factory=create_pairs)
    copied: TensorPairs = field(default_factory=create_pairs)
    own_statistics: TensorPairs = field(default_factory=create_pairs)
    """Running statistics that the teacher's forward pass updates."""


class Pairing:
    """Traverses both module trees once, and again only when a module or tensor has changed."""

    _groups: PairGroups
    _cache_key: object
    _has_converted_tensors: bool
    _referenced_members: list[Any]

    def __init__(self) -> None:
        self._clear_cache()

    def __reduce__(self) -> tuple[type[Pairing], tuple[()]]:
        return Pairing, ()  # a copy of the teacher must not include the student

    def get_tensor_pairs(
        self, teacher: nn.Module, student: nn.Module, buffers: BufferPolicy
    ) -> PairGroups:
        """Return the same object as the last call if nothing has changed."""
        arguments = teacher, student, buffers
        if self._cache_key != (arguments, *self._compute_fingerprint()):
            self._clear_cache()
            self._pair_modules(teacher, student, "student", buffers, set())
            if self._has_converted_tensors:  # the converted copies are valid for one update
                groups = self._groups
                self._clear_cache()
                return groups
            self._referenced_members = list(self._iterate_members())  # prevents the reuse of an id
            self._cache_key = arguments, *self._compute_fingerprint()
        return self._groups

    def _clear_cache(self) -> None:
        self._groups = PairGroups()
        self._tables: list[dict[str, Any]] = []
        self._referenced_members = []
        self._cache_key = None
        self._has_converted_tensors = False

    def _iterate_members(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, filter(None, self._tables)))

    def _compute_fingerprint(self) -> list[list[Any]]:
        # Flat lists, made without a Python loop: on a small model this is much of an update.
        tensors = list(chain.from_iterable(chain.from_iterable(vars(self._groups).values())))
        attributes = (list(map(getter, tensors)) for getter in _ATTRIBUTE_GETTERS)
        return [list(map(id, self._iterate_members())), *attributes]

    def _match_tables(
        self, teacher_table: dict[str, Any], student_table: dict[str, Any], path: str
    ) -> list[tuple[str, Any, Any]]:
        """Return the name and both values of each entry that the teacher has."""
        self._tables += teacher_table, student_table
        if different_names := teacher_table.keys() ^ student_table.keys():
            raise ValueError(
                f"{path} must have the teacher's modules, parameters and buffers, but differs in "
                f"{sorted(different_names)}. Create the teacher again."
            )
        return [
            (name, value, student_table[name])
            for name, value in teacher_table.items()
            if value is not None
        ]

    def _pair_modules(
        self,
        teacher: nn.Module,
        student: nn.Module,
        path: str,
        buffers: BufferPolicy,
        visited_ids: set[int],
    ) -> None:
        if get_child_table(teacher).keys() != get_child_table(student).keys():
            teacher, student = unwrap(teacher), unwrap(student)
        children = self._match_tables(get_child_table(teacher), get_child_table(student), path)
        parameter_tables = get_parameter_table(teacher), get_parameter_table(student)
        entries = {"average": self._match_tables(*parameter_tables, path)}
        teacher_buffers, student_buffers = get_buffer_table(teacher), get_buffer_table(student)
        if buffers == "own":
            self._tables += teacher_buffers, student_buffers
            entries["own"] = [
                (name, teacher_buffers[name], student_buffers[name])
                for name in _RUNNING_STATISTICS
                if teacher_buffers.get(name) is not None and student_buffers.get(name) is not None
            ]
        else:
            buffer_entries = self._match_tables(teacher_buffers, student_buffers, path)
            entries.setdefault(buffers, []).extend(buffer_entries)
        for policy, policy_entries in entries.items():
            for name, teacher_tensor, student_tensor in policy_entries:
                if id(teacher_tensor) not in visited_ids:  # tied tensors are updated once
                    visited_ids.add(id(teacher_tensor))
                    self._add_pair(teacher_tensor, student_tensor, f"{path}.{name}", policy)
        for name, teacher_child, student_child in children:
            if student_child is not None:
                self._pair_modules(
                    teacher_child, student_child, f"{path}.{name}", buffers, visited_ids
                )

    def _add_pair(self, tensor: Tensor, source: Tensor | None, path: str, policy: str) -> None:
        if source is None or source.shape != tensor.shape:
            actual_shape = None if source is None else tuple(source.shape)
            raise ValueError(f"{path} must have shape {tuple(tensor.shape)}, got {actual_shape}")
        if tensor.is_meta and not source.is_meta:
            raise ValueError(
                f"{path} is on {source.device}, but the teacher is on the meta device. "
                "Call the teacher's to_empty() and load its weights first."
            )
        if source.dtype != tensor.dtype or source.device != tensor.device:
            source, self._has_converted_tensors = source.to(tensor), True
        if policy == "own":
            pairs = self._groups.own_statistics
        elif policy == "copy" or not (tensor.is_floating_point() or tensor.is_complex()):
            pairs = self._groups.copied
        elif tensor.dtype in (torch.float16, torch.bfloat16):
            pairs = self._groups.half_precision
        else:
            pairs = self._groups.full_precision
        pairs.append(tensor, source)
