"""Adversarial images, by gradient ascent on the pixels."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from .._checks import (
    check_count,
    check_floating,
    check_not_negative,
    check_positive,
    check_shape,
    promote_to_float32,
)
from .._modules import use_eval_mode


def generate_adversarial_images(
    encoder: Callable[[Tensor], Tensor],
    objective: Callable[[Tensor], Tensor],
    images: Tensor,
    *,
    step_size: float = 20 / 128,
    step_count: int = 15,
    distance_weight: float = 1.0,
    pixel_range: tuple[Tensor, Tensor] | tuple[float, float] | None = None,
) -> Tensor:
    r"""Change images to raise an objective while their features stay close (Volpi et al., 2018).

    Starting at :math:`x' = x`, it repeats this step of gradient ascent on the pixels:

    .. math::
        x' \leftarrow x' + \rho\,\nabla_{x'}
        \Big(J(f(x')) - \gamma\,\overline{(f(x') - f(x))^2}\Big)

    The bar is the mean over one image's features. No parameter gets a gradient.

    Args:
        encoder: :math:`f`, from images to features :math:`(B, *)`. A module runs in eval mode, so
            that an image's result does not depend on its batch. A function controls the modes of
            the modules that it calls.
        objective: :math:`J`, from features to one value for each image, such as a head's
            cross-entropy with ``reduction="none"``.
        images: the inputs :math:`x` of ``encoder``, of shape :math:`(B, *)`.
        step_size: :math:`\rho`. Code that ascends a batch's mean at the rate :math:`r` has
            :math:`\rho = r / B`.
        step_count: the number of steps.
        distance_weight: the weight :math:`\gamma` of the distance between the features.
        pixel_range: the lowest and the highest value, to which the result is clamped at the end.

    Returns:
        :math:`x'`, with the shape and dtype of ``images`` and without a gradient.

    Example:
        >>> model, head = SmallConvNet().eval(), torch.nn.Linear(128, 2)
        >>> images, labels = torch.randn(2, 3, 32, 32), torch.tensor([0, 1])
        >>> def compute_losses(features):
        ...     return torch.nn.functional.cross_entropy(head(features), labels, reduction="none")
        >>> harder = generate_adversarial_images(model, compute_losses, images)
        >>> compute_losses(model(harder)) > compute_losses(model(images))
        tensor([True, True])
    """
    check_floating("images", images)
    check_positive("step_size", step_size)
    check_count("step_count", step_count)
    check_not_negative("distance_weight", distance_weight)
    # In 16 bits, most steps would round to zero.
    adversarial, original_features = promote_to_float32(images.detach()), None
    for _ in range(step_count):
        mode = use_eval_mode(encoder) if isinstance(encoder, nn.Module) else nullcontext()
        with mode, torch.enable_grad():
            inputs = adversarial.detach().requires_grad_()
            features = encoder(inputs.to(images.dtype))
            if original_features is None:
                original_features = features.detach()
            values = objective(features)
            check_shape("the objective's output", values, (len(images),))
            differences = promote_to_float32(features - original_features).flatten(1)
            total = (values - distance_weight * differences.square().mean(1)).sum()
            (gradient,) = torch.autograd.grad(total, inputs)
        adversarial = adversarial.add(gradient, alpha=step_size)
    if pixel_range is not None:
        adversarial = adversarial.clamp_min(pixel_range[0]).clamp_max(pixel_range[1])
    return adversarial.to(images.dtype)
