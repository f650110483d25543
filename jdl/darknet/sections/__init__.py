"""The kinds of section that Darknet has, by their names in a cfg."""

from jdl.darknet._section import Section, keys
from jdl.darknet.sections import convolutional, dense, heads, merging, pointwise, pooling, reshaping

BUILT_IN: dict[str, type[Section]] = {
    "convolutional": convolutional.Convolutional,
    "connected": dense.Connected,
    "local": dense.Local,
    "maxpool": pooling.MaxPoolSection,
    "local_avgpool": pooling.LocalAvgPool,
    "avgpool": pooling.AvgPoolSection,
    "route": merging.Route,
    "shortcut": merging.Shortcut,
    "sam": merging.Sam,
    "scale_channels": merging.ScaleChannels,
    "reorg": reshaping.ReorgSection,
    "reorg3d": reshaping.Reorg3d,
    "upsample": reshaping.UpsampleSection,
    "crop": reshaping.CropSection,
    "activation": pointwise.Activation,
    "batchnorm": pointwise.BatchNormSection,
    "softmax": pointwise.SoftmaxSection,
    "dropout": pointwise.Identity,
    "empty": pointwise.Identity,
    "cost": pointwise.Identity,
    "contrastive": pointwise.Contrastive,
    "yolo": heads.YoloSection,
    "Gaussian_yolo": heads.GaussianYolo,
    "region": heads.Region,
    "detection": heads.Detection,
}

ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
    "silence": "empty",
}

UNSUPPORTED = keys(
    """rnn gru lstm crnn conv_lstm history implicit implicit_add implicit_mul normalization lrn deconv
    deconvolutional l2norm logistic iseg reorg_old"""
)
