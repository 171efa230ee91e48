import pytest
import torch
from torch.testing import assert_close

from ossdg_components.data.augmentation import Augmentation


def test_no_augmentation_returns_the_pixels():
    pixels = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    assert Augmentation(16)(pixels)[0] is pixels


def test_masks_follow_crops_and_flips():
    augmentation = Augmentation(32, crop=0.4, flip=True)
    masks = torch.zeros(64, 1, 48, 48, dtype=torch.bool)
    masks[..., 10:30, 8:26] = True
    pixels, moved_masks = augmentation(masks.expand(-1, 3, -1, -1).byte() * 255, masks)
    assert augmentation.input_size == 48
    assert (moved_masks != (pixels[:, :1] > 127.5)).float().mean() < 1e-3
    assert len(moved_masks.flatten(1).unique(dim=0)) > 32


def test_empty_mask_becomes_all_foreground():
    masks = torch.zeros(1, 1, 16, 16, dtype=torch.bool)
    assert Augmentation(16)(torch.zeros(1, 3, 16, 16, dtype=torch.uint8), masks)[1].all()


def test_crops_stay_inside_the_image_and_keep_the_stated_area():
    ramp = torch.arange(200, dtype=torch.uint8).expand(200, 200)
    pixels = torch.stack((ramp, ramp.T, ramp)).expand(100, -1, -1, -1)
    cropped, _ = Augmentation(20, crop=0.5)(pixels)
    steps = cropped[:, 0, 0].diff(), cropped[:, 1, :, 0].diff()
    for step in steps:  # padding would flatten the ends of the ramp
        assert_close(step, step[:, 9:10].expand_as(step), atol=1e-3, rtol=0)
    areas = steps[0][:, 0] * steps[1][:, 0] / 100
    assert [areas.min().item(), areas.max().item()] == pytest.approx([0.5, 1], abs=0.03)


def test_flip_mirrors_about_half_of_the_images():
    pixels = torch.arange(16, dtype=torch.uint8).expand(200, 3, 16, 16)
    flipped, _ = Augmentation(16, flip=True)(pixels)
    is_mirrored = flipped[:, 0, 0, 0] > 7
    assert 80 < is_mirrored.sum() < 120
    assert_close(flipped[is_mirrored], pixels[is_mirrored].flip(3).float(), atol=1e-4, rtol=0)


def test_colour_jitter_scales_grey_by_the_brightness_alone():
    grey = torch.full((300, 3, 4, 4), 100, dtype=torch.uint8)
    jittered, _ = Augmentation(4, colour=0.5)(grey)
    assert_close(jittered, jittered[:, :1, :1, :1].expand_as(jittered), atol=0.05, rtol=0)
    assert [jittered.min().item(), jittered.max().item()] == pytest.approx([50, 150], abs=3)


def test_colour_jitter_changes_hue_and_makes_some_images_grey():
    red = torch.tensor([160, 80, 80], dtype=torch.uint8).view(1, 3, 1, 1).expand(400, 3, 2, 2)
    colours = Augmentation(2, colour=0.8)(red)[0][..., 0, 0]
    is_grey = colours.amax(1) - colours.amin(1) < 0.1
    assert 0.12 < is_grey.float().mean() < 0.28
    assert set(colours[~is_grey].argmax(1).tolist()) == {0, 1, 2}
