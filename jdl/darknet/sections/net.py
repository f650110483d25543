"""[net]: the input's size. Its other keys are for training."""

import dataclasses

from jdl.darknet._section import Section, key, keys


@dataclasses.dataclass(frozen=True)
class Net(Section):
    height: int = key(minimum=1)
    width: int = key(minimum=1)
    channels: int = key(minimum=1)
    letter_box: bool = False
    stretch_contrast: bool = False  # jdl's own key, which Darknet passes over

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
