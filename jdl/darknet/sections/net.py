"""[net]: the input's size and pixels. Its other keys are for training."""

import dataclasses
from typing import Literal

import numpy as np

from jdl._base.detector import InputSpec
from jdl.darknet._section import Section, key, keys


@dataclasses.dataclass(frozen=True)
class Net(Section):
    height: int = key(minimum=1)
    width: int = key(minimum=1)
    channels: int = key(minimum=1)
    letter_box: bool = False
    # These keys are jdl's own, and Darknet ignores them. They keep the fields of a `DetectorSpec` that was changed.
    stretch_contrast: bool = False
    jdl_letterbox: Literal["false", "true", "centred", "top_left"] | None = None
    jdl_pad_value: float = key(0.5, minimum=0, maximum=1)
    jdl_bgr: bool = False
    jdl_align_corners: bool = True
    jdl_cubic: bool = False
    jdl_area: bool = False
    jdl_mean: tuple[float, ...] = (0.0,)
    jdl_std: tuple[float, ...] = (1.0,)

    ignored_keys = keys(
        """batch subdivisions learning_rate learning_rate_min momentum decay policy burn_in power max_batches
        max_epochs steps scales step scale gamma seq_scales sgdr_cycle sgdr_mult adam b1 b2 eps ema_alpha seen
        angle aspect saturation exposure hue flip blur gaussian_noise mixup cutmix mosaic mosaic_bound max_crop
        min_crop max_ratio min_ratio center random clip label_smooth_eps resize_step attention adversarial_lr
        max_chart_loss loss_scale dynamic_minibatch optimized_memory workspace_size_limit_mb use_cuda_graph
        cudnn_half time_steps track augment_speed sequential_subdivisions init_sequential_subdivisions
        try_fix_nan contrastive contrastive_jit_flip contrastive_color unsupervised weights_reject_freq
        equidistant_point badlabels_rejection_percentage num_sigmas_reject_badlabels inputs notruth"""
    )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def input_spec(self, dialect: str) -> InputSpec:
        usual = self.letter_box or dialect != "alexeyab"
        return InputSpec(
            input_shape=self.shape,
            letterbox={None: usual, "false": False, "true": True}.get(self.jdl_letterbox, self.jdl_letterbox),  # type: ignore[arg-type]
            pad_value=self.jdl_pad_value,
            bgr=self.jdl_bgr,
            align_corners=self.jdl_align_corners,
            cubic=self.jdl_cubic,
            area=self.jdl_area,
            mean=self.jdl_mean[0] if len(self.jdl_mean) == 1 else self.jdl_mean,
            std=self.jdl_std[0] if len(self.jdl_std) == 1 else self.jdl_std,
            stretch_contrast=self.stretch_contrast,
        )

    def changes_for(self, spec: InputSpec, dialect: str) -> dict[str, str | None]:
        """Returns the keys to set, or with None to delete, so that `input_spec` gives these fields."""
        keys: dict[str, str | None] = {}
        for name, old in vars(self.input_spec(dialect)).items():
            if np.array_equal(new := vars(spec)[name], old):
                continue
            if name == "input_shape":
                keys |= dict(zip(("height", "width", "channels"), map(str, new), strict=True))
            elif name == "letterbox" and isinstance(new, bool) and dialect == "alexeyab":
                keys |= {"letter_box": str(int(new)), "jdl_letterbox": None}
            else:
                text = ",".join(map(str, np.ravel(int(new) if isinstance(new, bool) else new).tolist()))
                keys[name if name == "stretch_contrast" else f"jdl_{name}"] = (
                    str(new).lower() if name == "letterbox" else text
                )
        return keys
