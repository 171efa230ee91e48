from examples.segmentation import compute_mean_iou, train_model
from ossdg_components import style_aug_layers


def test_example_trains_with_layers_in_the_encoder():
    model = train_model(use_gpsa=True, step_count=10, seed=0)
    layers = style_aug_layers(model)
    assert list(layers) == ["encoder.0", "encoder.1", "encoder.2"]
    assert all(layer.running_variances.any() for layer in layers.values())
    assert 0.1 < compute_mean_iou(model, "source") < 1
