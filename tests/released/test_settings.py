"""Each method and preset resolves as in release 0.1.0, apart from the changes listed here."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from ossdg_components.methods import DEBUG
from ossdg_components.training import make_settings
from ossdg_components.training.config.layers import flatten

SNAPSHOT = (Path(__file__).parent / "0.1.0" / "settings.jsonl").read_text().splitlines()
SIGLIP = "vit_base_patch16_siglip_224.v2_webli"
KASE_ON_FEATURES = {"steps": 120, "lr": 0.003, "weight_decay": 0.0, "score": "combined"}
DEBUG_ON_BEST = {
    "debug.style": "seeded",
    "steps": 100,
    "batch_size": 32,
    "debug.kd_weight": 0.1,
    "debug.ova_weight": 1.0,
    "debug.boundary_view": "edges",
    "debug.edge_ce_weight": 0.5,
}


def get_intended_changes(method, preset, released):
    changes = {"flip": False}
    if preset == "paper":
        changes["threshold"] = 0.5  # other presets calibrate it
    else:
        changes["precision"] = "auto"
        changes |= {"kase.mirror": False} if "kase.mirror" in released else {}
    if released["image_size"] == 112 and "kase.dropout" not in released:  # the shared quick
        changes["threshold"] = "midrange"
    if "clip" in released["backbone"]:
        changes |= {"backbone": SIGLIP, "edge_maps": 0}
    if "clip" in released["backbone"] and released["score"] == "ridge":
        changes["score"] = "combined"
    if "kase.dropout" in released and preset != "paper":
        changes["kase.dropout"] = 0.2
        if preset != "quick":
            changes |= KASE_ON_FEATURES if released["frozen_stages"] == "all" else {}
        elif released["frozen_stages"] == "all":
            changes |= {"lr": 0.001 if method == "self-ensemble" else 0.003, "threshold": 0.5}
    if "clip" in released["backbone"] and "debug.style" in released:
        # Release 0.1.0 switched DEBUG off in this preset, so only an ablation's choices remain.
        changes |= DEBUG_ON_BEST | flatten(
            {"debug": DEBUG.ablations.get(method, {}).get("debug", {})}
        )
    return changes


@pytest.mark.parametrize(
    "line", SNAPSHOT, ids=lambda line: "-".join(map(str, json.loads(line)[:3]))
)
def test_settings_match_the_released_snapshot(line):
    method, preset, protocol, released = json.loads(line)
    if method == "erm":  # it was DEBUG with every part switched off
        released["erm"] = {"label_smoothing": released.pop("debug")["label_smoothing"]}
    released = flatten(released)
    expected = released | get_intended_changes(method, preset, released)
    settings = make_settings(method, preset, protocol=protocol)
    actual = flatten(json.loads(json.dumps(asdict(settings))))
    assert {name: actual[name] for name in expected} == expected
