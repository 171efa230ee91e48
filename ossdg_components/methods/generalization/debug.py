"""DEBUG (Jiao et al.), whose baselines and ablations are settings of it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..._checks import check_count, check_fraction, check_not_negative
from ...backbones.controls import style_aug_disabled
from ...backbones.insertion import insert_style_aug
from ...heads import MultiBinaryHead
from ...losses.distillation import FeatureKDLoss
from ...losses.one_vs_all import EdgeOVALoss, OVALoss
from ...style.mixing import EFDMix, MixStyle
from ...style.uncertainty import DSU, GlobalProbStyleAug
from ...views.background import suppress_background
from ...views.edges import EdgeMap
from ...views.learned_edges import HED, DexiNed
from ...views.saliency_masks import compute_saliency_masks
from ..base import Method
from ..classifier import OpenSetClassifier, create_frozen_backbone_error
from ..presets import SHARED_PRESETS, Overrides
from ..probe import fit_probe_head
from ..random_views import MixedBatch, WeakOrStrongView
from ..training_data import TrainingData
from .adapter import ResidualAdapter
from .feature_views import EdgeView, StyledView, SuppressedView

_STYLE_LAYERS = {"gpsa": GlobalProbStyleAug, "dsu": DSU, "mixstyle": MixStyle, "efdmix": EFDMix}


@dataclass(frozen=True)
class DEBUGOptions:
    """The parts of DEBUG and their weights. The defaults are the whole method.

    Args:
        style: the style layer. 'seeded' is GPSA's substitute on a frozen backbone.
        sites: the modules that it follows; by default those that insert_style_aug chooses.
        p: the probability that a style layer is applied.
        decay: the weight (alpha) on the old value of GPSA's running variances.
        suppress: distil from the background-suppressed view, or else from a second style draw.
        kd_weight: the weight (lambda 2) of distillation; 0 disables it.
        temperature: the temperature (tau) of distillation.
        ova_weight: the weight (lambda 1) of the one-vs-all loss; 0 disables it.
        boundary_view: what supplies the one-vs-all positives. 'none' is plain OVA (Eq. 12).
        detector: makes the edge maps.
        detector_weights: a file for 'hed' or 'dexined'; by default they are downloaded.
        edge_ce_weight: adds cross-entropy on the boundary view, as the authors' code does.
        label_smoothing: of both cross-entropy terms.
        p_invert: an edge map's probability of light lines on black.
        edge_share: the fraction of each batch that is replaced by its edge maps.
        filter_share: the fraction that is replaced by randomly filtered images.
        patch_masks: take the masks from the encoder's own patch features, as is always done on a
            frozen backbone.
        view_count: on a frozen backbone, the number of images of each class that get views.
        adapter_width: on a frozen backbone, the hidden width of the trained adapter.

    Example:
        >>> DEBUG(OpenSetClassifier(SmallConvNet(), 2), DEBUGOptions(suppress=False)).needs_masks
        False
    """

    style: Literal["gpsa", "dsu", "mixstyle", "efdmix", "seeded", "none"] = "gpsa"
    sites: tuple[str, ...] | None = None
    p: float = 0.5
    decay: float = 0.8
    suppress: bool = True
    kd_weight: float = 1.0
    temperature: float = 1.0
    ova_weight: float = 1.0
    boundary_view: Literal["edges", "weak", "strong", "none"] = "edges"
    detector: Literal["sobel", "canny", "hed", "dexined"] = "sobel"
    detector_weights: str | None = None
    edge_ce_weight: float = 0.0
    label_smoothing: float = 0.0
    p_invert: float = 0.0
    edge_share: float = 0.0
    filter_share: float = 0.0
    patch_masks: bool = False
    view_count: int = 4
    adapter_width: int = 32

    def __post_init__(self) -> None:
        for name in ("view_count", "adapter_width"):
            check_count(name, getattr(self, name))
        for name in ("kd_weight", "ova_weight", "edge_ce_weight", "edge_share", "filter_share"):
            check_not_negative(name, getattr(self, name))
        check_fraction("label_smoothing", self.label_smoothing)
        check_fraction("edge_share plus filter_share", self.edge_share + self.filter_share)
        if self.detector_weights and self.detector in ("sobel", "canny"):
            raise ValueError(f"detector_weights needs 'hed' or 'dexined', got {self.detector!r}")


_EARLY_SITES = ["maxpool", "layer1", "layer2", "layer3"]
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
# Label smoothing offsets the confidence that edge maps add, so variants without them have none.
_NO_SMOOTHING: Overrides = {"label_smoothing": 0.0}
_NO_EXPANSION: Overrides = {"style": "none", "kd_weight": 0.0}
_NO_GROWTH: Overrides = {"ova_weight": 0.0, "edge_ce_weight": 0.0} | _NO_SMOOTHING
_PRESET_OPTIONS: dict[str, Overrides] = {
    "best": {"style": "seeded", "patch_masks": True, "kd_weight": 0.1, "edge_ce_weight": 0.5},
    "small": {
        "sites": _EARLY_SITES,
        "kd_weight": 0.0,
        "ova_weight": 0.0,
        "p_invert": 0.5,
        "label_smoothing": 0.1,
        "edge_share": 0.375,
        "filter_share": 0.125,
    },
    "quick": {
        "sites": _EARLY_SITES,
        "kd_weight": 0.1,
        "edge_ce_weight": 0.5,
        "p_invert": 0.5,
        "label_smoothing": 0.1,
    },
    "paper": {"sites": ["conv1", *_EARLY_SITES, "layer4"], "kd_weight": 0.1, "detector": "hed"},
}
_TABLE_VIII = ("kd", "gpsa", "bs kd", "gpsa kd", "bs gpsa kd", "eova", "bs kd eova", "gpsa kd eova")


def _build_table_viii_options(row: str) -> Overrides:
    """Return the options of the row of Table VIII that ticks the named parts."""
    parts = row.split()
    return {
        "style": "gpsa" if "gpsa" in parts else "dsu",
        "suppress": "bs" in parts,
        "boundary_view": "edges" if "eova" in parts else "none",
        **({} if "eova" in parts else _NO_SMOOTHING),
        **({} if "kd" in parts else {"kd_weight": 0.0}),
    }


_ABLATIONS: dict[str, tuple[str, Overrides]] = {
    "dsu-ova": ("DSU and a plain one-vs-all head: DEBUG's baseline", _build_table_viii_options("")),
    "domain-expansion": ("DEBUG without the one-vs-all head", _NO_GROWTH),
    "boundary-growth": ("DEBUG without style layers and distillation", _NO_EXPANSION),
} | {
    f"variant-{number}": (
        f"The row of DEBUG's Table VIII with {', '.join(row.upper().split())}",
        _build_table_viii_options(row),
    )
    for number, row in enumerate(_TABLE_VIII, 1)
}


class DEBUG(Method):
    r"""Domain expansion and boundary growth (Jiao et al.).

    The loss is the paper's Eq. 14:

    .. math:: L = L_\text{ce} + \lambda_1 L_\text{eova} + \lambda_2 L_\text{kd}

    It inserts the style layers into the classifier's backbone. If the backbone is frozen, the same
    losses train a :class:`ResidualAdapter` on the cached features of the views instead, and
    :class:`Probe`'s head is fitted to its output.

    Args:
        classifier: the model to train.
        options: by default the whole method, with Sobel edges.

    Shape:
        - Input: normalised images :math:`(B, 3, H, W)`, labels :math:`(B)` and foreground masks
          :math:`(B, 1, H, W)`.
        - Output: the weighted terms ``ce``, ``ova``, ``kd`` and ``edge_ce`` that are in use.

    Example:
        >>> method = DEBUG(OpenSetClassifier(SmallConvNet(), 2))
        >>> images, labels = torch.randn(2, 3, 32, 32), torch.tensor([0, 1])
        >>> sorted(method(images, labels, masks=images[:, :1] > 0))
        ['ce', 'kd', 'ova']
    """

    Options = DEBUGOptions
    options: DEBUGOptions
    view_features: Tensor
    view_rows: Tensor
    presets: ClassVar = {
        name: SHARED_PRESETS[name] | {"debug": options} for name, options in _PRESET_OPTIONS.items()
    }
    protocol_presets: ClassVar = {
        ("paper", "pacs"): {"debug": {"kd_weight": 1.0}},
        ("paper", "domainnet126"): {"batch_size": 96, "lr": 0.003},
    }
    default_preset = "best"
    ablations: ClassVar = {
        name: {"summary": summary, "preset": "quick", "debug": options}
        for name, (summary, options) in _ABLATIONS.items()
    }

    @classmethod
    def adjust_preset(cls, settings: Mapping[str, Any]) -> Overrides:
        options: Overrides = {}
        if not str(settings["backbone"]).startswith(_RESNETS):
            options["sites"] = None  # the presets name the modules of a ResNet
        if settings["masks"] == "none":
            options["suppress"] = False
        elif settings["masks"] != "clip":
            options["patch_masks"] = False  # the user chose other masks
        if settings["frozen_stages"] == "all":
            # The adapter learns from few images; the head is then fitted on all of them.
            return {"debug": options, "steps": 100, "batch_size": 32}
        if any(value == "seeded" for name, value in settings.items() if name.endswith(".style")):
            options["style"] = "gpsa"
        return super().adjust_preset(settings) | {"debug": options}

    def __init__(self, classifier: OpenSetClassifier, options: DEBUGOptions | None = None) -> None:
        super().__init__(classifier, options)
        options, encoder = self.options, classifier.encoder
        _validate_options(options, classifier.takes_features)
        self._suppresses = options.suppress and options.kd_weight > 0
        self._has_boundary_view = options.boundary_view != "none" and bool(
            options.ova_weight or options.edge_ce_weight
        )
        self.boundary_view: nn.Module | None = None
        self.mix: nn.Module | None = None
        if classifier.takes_features:
            if self._suppresses and not options.patch_masks:
                warnings.warn(
                    "With frozen_stages 'all', masks come from the backbone's patch features, so "
                    "the setting masks has no effect. Set frozen_stages to a number to use it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            adapter = ResidualAdapter(encoder.num_features, options.adapter_width)
            norm = nn.RMSNorm(encoder.num_features, 1e-12, elementwise_affine=False)
            classifier.set_head(adapter, norm, classifier.head)
            # Not checkpointed: before_training reads them from the feature cache again.
            self.register_buffer("view_features", torch.empty(0), persistent=False)
            self.register_buffer("view_rows", torch.empty(0), persistent=False)
        else:
            self._prepare_backbone()
        if options.ova_weight:
            # Eq. 13 never shows the head a positive image, so it could not score one.
            self.trains_score = None if self._has_boundary_view else "ova"
            shared, sizes = (
                classifier.score == "ova",
                (encoder.num_features, classifier.num_classes),
            )
            self.binary_head = classifier.scorer if shared else MultiBinaryHead(*sizes)
        self.ce = nn.CrossEntropyLoss(label_smoothing=options.label_smoothing)
        self.ova, self.edge_ova = OVALoss(), EdgeOVALoss()
        self.kd = FeatureKDLoss(options.temperature, layout="NCHW")

    def _prepare_backbone(self) -> None:
        options, encoder = self.options, self.classifier.encoder
        self.needs_masks = self._suppresses and not options.patch_masks
        if self._has_boundary_view:
            self.boundary_view = (
                _build_edge_map(options, encoder.model)
                if options.boundary_view == "edges"
                else WeakOrStrongView(options.boundary_view == "strong")
            )
        if any(fractions := (options.edge_share, options.filter_share)):
            self.mix = MixedBatch(_build_edge_map(options, encoder.model), *fractions)
        if options.style != "none":
            insert_style_aug(
                encoder.model,
                options.sites,
                layer=_STYLE_LAYERS[options.style],
                example_input=self.classifier.example_input,
                p=options.p,
                **({"decay": options.decay} if options.style == "gpsa" else {}),
            )

    def before_training(self, data: TrainingData) -> None:
        if not self.classifier.takes_features:
            return
        options, indices = self.options, data.sample_indices(self.options.view_count)

        def encode_styled(draw: int) -> Tensor:
            if options.style == "none":
                return torch.cat([features for features, _ in data.iterate_source(indices)])
            with StyledView(data.pixel_range, options.sites, draw) as view:
                return data.encode_view(view, indices)

        styled = target = edges = encode_styled(0)
        if options.kd_weight:
            target = (
                data.encode_view(SuppressedView(), indices)
                if options.suppress
                else encode_styled(1)
            )
        if self._has_boundary_view:
            edges = data.encode_view(EdgeView(data.pixel_range, _load_detector(options)), indices)
        self.view_features = torch.stack((styled, target, edges))
        # sample_indices orders its result by class: store each class's first row and row count.
        counts = data.labels[indices].bincount(minlength=self.classifier.num_classes)
        self.view_rows = torch.stack((counts.cumsum(0) - counts, counts))

    def forward(
        self, images: Tensor, labels: Tensor, masks: Tensor | None = None
    ) -> dict[str, Tensor]:
        options, classifier = self.options, self.classifier
        head = classifier.head_modules[-1] if classifier.takes_features else classifier.head
        outputs = (
            self._adapt_views(images, labels)
            if classifier.takes_features
            else self._encode_views(images, masks)
        )
        losses = {"ce": self.ce(head(outputs["pooled"]), labels)}
        if "plain" in outputs:
            losses["ce"] = (losses["ce"] + self.ce(head(outputs["plain"]), labels)) / 2
        if options.kd_weight:
            losses["kd"] = options.kd_weight * self.kd(outputs["student"], outputs["target"])
        if self._has_boundary_view and options.edge_ce_weight:
            losses["edge_ce"] = options.edge_ce_weight * self.ce(head(outputs["edges"]), labels)
        if options.ova_weight:
            logits = self.binary_head(outputs["pooled"])
            losses["ova"] = options.ova_weight * (
                self.edge_ova(logits, self.binary_head(outputs["edges"]), labels)
                if self._has_boundary_view
                else self.ova(logits, labels)
            )
        return losses

    def _encode_views(self, images: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
        """Return the encoder's features of each view that a loss reads."""
        encoder = self.classifier.encoder
        if self.needs_masks and masks is None:
            raise ValueError("masks are needed for background suppression, or set suppress=False")
        spatial, pooled = encoder(images if self.mix is None else self.mix(images))
        outputs = {"pooled": pooled, "student": spatial}
        with torch.no_grad():
            views = self._compute_extra_views(images, masks, spatial if self.mix is None else None)
            if self.options.kd_weight:
                outputs["target"] = encoder(views.get("suppressed", images)).spatial
        if self._has_boundary_view:
            with style_aug_disabled(encoder):
                outputs["edges"] = encoder(views[self.options.boundary_view]).pooled
        return outputs

    def _adapt_views(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the adapted ``features``, and the adapted views of an image of each label."""
        if not self.view_rows.numel():
            raise ValueError("On a frozen backbone, call before_training before the first step")
        starts, counts = self.view_rows[:, labels]
        rows = starts + torch.randint_like(labels, 2**31) % counts
        inputs = torch.cat((features[None], self.view_features[:, rows])).flatten(0, 1)
        plain, styled, target, edges = self.classifier.apply_head(inputs)[0].chunk(4)
        return {
            "plain": plain,
            "pooled": styled,
            "student": styled,
            "target": target,
            "edges": edges,
        }

    def after_training(self, data: TrainingData) -> None:
        if self.classifier.takes_features:
            adapter = self.classifier.head_modules[0]
            self.classifier.set_head(adapter, *fit_probe_head(data, adapter))

    def views(self, images: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
        mixed = {} if self.mix is None else {"mixed": self.mix(images)}
        return mixed | self._compute_extra_views(images, masks)

    def _compute_extra_views(
        self, images: Tensor, masks: Tensor | None, spatial: Tensor | None = None
    ) -> dict[str, Tensor]:
        views = {}
        if self._suppresses and self.options.patch_masks:
            spatial = self.classifier.encoder(images).spatial if spatial is None else spatial
            masks = compute_saliency_masks(spatial, images.shape[2:])
        if self._suppresses and masks is not None:
            views["suppressed"] = suppress_background(images, masks)
        if self.boundary_view is not None:
            views[self.options.boundary_view] = self.boundary_view(images)
        return views


def _validate_options(options: DEBUGOptions, is_frozen: bool) -> None:
    if not is_frozen:
        if options.style == "seeded":
            raise ValueError("debug.style 'seeded' needs frozen_stages 'all'. Set it to 'gpsa'.")
        return
    # A cached view is computed once, so it cannot depend on the batch or on a new random draw.
    supported_values = {
        "style": ("seeded", "none"),
        "boundary_view": ("edges", "none"),
        "p_invert": (0,),
        "edge_share": (0,),
        "filter_share": (0,),
    }
    for name, values in supported_values.items():
        if (value := getattr(options, name)) not in values:
            raise create_frozen_backbone_error(f"debug.{name} {value!r}")


def _build_edge_map(options: DEBUGOptions, model: nn.Module) -> EdgeMap:
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    detector = _load_detector(options)
    if getattr(model, "pretrained_cfg", None):
        return EdgeMap.for_model(model, detector, p_invert=options.p_invert)
    mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD  # as training normalises for it
    return EdgeMap(detector, mean=mean, std=std, p_invert=options.p_invert)


def _load_detector(options: DEBUGOptions) -> Literal["sobel", "canny"] | nn.Module:
    if options.detector == "sobel" or options.detector == "canny":
        return options.detector
    return (HED if options.detector == "hed" else DexiNed).pretrained(options.detector_weights)
