import pytest

from ossdg_components.training import make_settings


def test_later_layers_override_earlier_ones(tmp_path):
    (config := tmp_path / "settings.yaml").write_text("lr: 1e-2\nseed: 3\ndebug:\n  p: 0.2\n")
    settings = make_settings("dsu-ova", "paper", protocol="domainnet126", config=config, seed=4)
    assert (settings.lr, settings.seed, settings.batch_size) == (0.01, 4, 96)
    assert (settings.debug.p, settings.debug.style, settings.debug.detector) == (0.2, "dsu", "hed")


def test_paper_preset_distillation_weight_depends_on_the_protocol():
    weights = [make_settings("debug", "paper", protocol=p).debug.kd_weight for p in ("pacs", None)]
    assert weights == [1.0, 0.1]


def test_epochs_override_the_preset_steps():
    assert make_settings("debug", "quick", epochs=3).steps is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_encodings_and_formats_are_read(encoding, tmp_path):
    (config := tmp_path / "s.yaml").write_text("steps: 7\r\nmasks: été\r\ndebug:\r\n", encoding)
    settings = make_settings("debug", config=config)
    assert (settings.steps, settings.masks) == (7, "été")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stesp: 3", "no setting 'stesp'. Did you mean 'steps'"),
        ("debug:\n  kd_wieght: 3", "'debug.kd_weight'"),
        ("steps: many", "steps"),
        ("steps: 0", "steps must be at least 1"),
        ("lr: .nan", "lr must be positive"),
        ("image_size: 99999", "at most 2048"),
        ("debug:\n  style: gspa", "gspa"),
        ("steps: 1\nsteps: 2", "steps is set twice"),
        ("lr:", "'lr' is empty"),
        ("pretrained:", "'pretrained' is empty"),
        ("debug:\n  p:", "'debug.p' is empty"),
        ("steps=3", "name: value"),
        ("lr: !!python/name:os.getcwd ''", "Cannot read the settings"),
    ],
)
def test_invalid_setting_is_named_in_the_error(text, message, tmp_path):
    (config := tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_settings("debug", config=config)


def test_later_layer_discards_dependent_settings(tmp_path):
    (first := tmp_path / "first.yaml").write_text("steps: 4\nseed: 1")
    (second := tmp_path / "second.yaml").write_text("seed: 2")
    settings = make_settings("erm", config=[first, second])
    assert (settings.steps, settings.min_epochs, settings.seed) == (4, 0, 2)
    assert make_settings("erm", config=first, epochs=30).steps is None
    assert make_settings("erm", "paper", score="entropy").threshold == 0.5
    assert make_settings("erm", "paper", score="energy").threshold is None


def test_tuned_backbone_gets_the_ridge_score_unless_the_user_names_another():
    assert make_settings("debug").score == "combined"
    assert make_settings("debug", frozen_stages=-2).score == "ridge"
    assert make_settings("debug", frozen_stages=-2, score="combined").score == "combined"
