"""The checks that need all the layers of one insertion, kept on the model that it was given."""

import re
from typing import Any

from torch import Tensor, nn

from .attachment import CONTAINER_NAME, StyledForward, iterate_forwards
from .train_hooks import add_train_hook, remove_train_hook

_ATTRIBUTE_NAME = "_style_aug_record"
_LAYER_KEY = re.compile(rf"(^|\.){CONTAINER_NAME}\.\d+(_up\d+)?\.")


class InsertionRecord:
    """Rejects checkpoints for other sites and replaced hosts, and loads the keys of 0.1.0."""

    def __init__(self, model: nn.Module, forwards: dict[str, StyledForward]) -> None:
        self.forwards = forwards
        self.load_hook = model.register_load_state_dict_pre_hook(self._prepare_state_dict)
        add_train_hook(model, self._check_hosts)
        vars(model)[_ATTRIBUTE_NAME] = self
        _exclude_from_save_pretrained(model)

    def _check_hosts(self, model: nn.Module) -> None:
        if not model.training:
            return
        present = set(model.modules())
        if lost_sites := [
            site
            for site, forward in self.forwards.items()
            if forward.is_attached and forward.owner not in present
        ]:
            raise RuntimeError(
                f"The modules at {lost_sites} were replaced, so their style layers would never "
                "run. Call remove_style_aug, then insert_style_aug again."
            )

    def _prepare_state_dict(
        self,
        model: nn.Module,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        paths = {forward: prefix + path for path, forward in iterate_forwards(model)}
        paths = {each: paths[each] for each in self.forwards.values() if each in paths}
        for index, forward in enumerate(self.forwards.values()):
            released_path = f"{prefix}{CONTAINER_NAME}.{index}."  # 0.1.0 numbered the sites
            for key in [key for key in state_dict if key.startswith(released_path)]:
                if forward in paths:
                    state_dict[paths[forward] + key[len(released_path) :]] = state_dict.pop(key)
        layer_keys = [
            key for key in state_dict if key.startswith(prefix) and _LAYER_KEY.search(key)
        ]
        for forward, path in paths.items():
            # A container without entries resets itself, which is right only if no layer has any.
            container_path = path.removesuffix(f"{forward.key}.")
            if layer_keys and not any(key.startswith(container_path) for key in layer_keys):
                missing_keys += [path + name for name in forward.initial_state]


def remove_records(model: nn.Module) -> None:
    """Remove the records in ``model``, and their layers, also those of replaced hosts."""
    for module in list(model.modules()):
        if record := vars(module).pop(_ATTRIBUTE_NAME, None):
            for forward in record.forwards.values():
                forward.detach()
            record.load_hook.remove()
            remove_train_hook(module, record._check_hosts)


def _exclude_from_save_pretrained(model: nn.Module) -> None:
    """Make transformers' ``save_pretrained`` write the plain model's keys."""
    for module in model.modules():
        if isinstance(excluded_keys := vars(module).get("_keys_to_ignore_on_save"), set):
            for path, forward in iterate_forwards(module):
                own_keys = {path + name for name in forward.initial_state}
                excluded_keys |= own_keys
                forward.save_exclusions.append((excluded_keys, own_keys))
