"""The parts of Caffe's protobuf schema that jdl reads, as message classes."""

import functools
from typing import Any

from jdl._base.extras import require

# A field is "type name", with * for a repeated one, = for a default, and : for its number in a binary file.
# A prototxt names its fields, so theirs are simply counted.
_FILLERS = "Filler weight_filler, Filler bias_filler"
_WINDOW = (
    "uint32 pad_h, uint32 pad_w, uint32 kernel_h, uint32 kernel_w, uint32 stride_h, uint32 stride_w, Engine engine"
)
_PARAMETERS = {
    "batch_norm": "bool use_global_stats=true, float moving_average_fraction, float eps=1e-5",
    "concat": "int32 axis=1, uint32 concat_dim",
    "convolution": "uint32 num_output, bool bias_term=true, uint32 *pad, uint32 *kernel_size, uint32 *stride, "
    f"uint32 *dilation, uint32 group=1, int32 axis=1, bool force_nd_im2col, {_WINDOW}, {_FILLERS}",
    "detection_output": "uint32 num_classes, bool share_location=true, int32 background_label_id, Nms nms_param, "
    "SaveOutput save_output_param, CodeType code_type, bool variance_encoded_in_target, int32 keep_top_k, "
    "float confidence_threshold, bool visualize, float visualize_threshold, string save_file, bool clip",
    "dropout": "float dropout_ratio",
    "eltwise": "Operation operation=SUM, float *coeff, bool stable_prod_grad",
    "elu": "float alpha=1",
    "flatten": "int32 axis=1, int32 end_axis=-1",
    "inner_product": f"uint32 num_output, bool bias_term=true, int32 axis=1, bool transpose, {_FILLERS}",
    "input": "BlobShape *shape",
    "norm": "bool across_spatial=true, Filler scale_filler, bool channel_shared=true, float eps=1e-10",
    "permute": "uint32 *order",
    "pooling": "PoolMethod pool, uint32 pad, uint32 kernel_size, uint32 stride=1, bool global_pooling, "
    f"RoundMode round_mode, bool ceil_mode=true, {_WINDOW}",
    "power": "float power=1, float scale=1, float shift",
    "prelu": "Filler filler, bool channel_shared",
    "prior_box": "float *min_size, float *max_size, float *aspect_ratio, bool flip=true, bool clip, float *variance, "
    "uint32 img_size, uint32 img_h, uint32 img_w, float step, float step_h, float step_w, float offset=0.5",
    "relu": "float negative_slope, Engine engine",
    "reshape": "BlobShape shape, int32 axis, int32 num_axes=-1",
    "scale": "int32 axis=1, int32 num_axes=1, Filler filler, bool bias_term, Filler bias_filler",
    "sigmoid": "Engine engine",
    "slice": "int32 axis=1, uint32 *slice_point, uint32 slice_dim",
    "softmax": "Engine engine, int32 axis=1",
    "upsample": "float scale, uint32 stride",
    "tanh": "Engine engine",
    "transform": "float scale, bool mirror, uint32 crop_size, string mean_file, float *mean_value, bool force_color, "
    "bool force_gray",
}
_MESSAGES = {
    "Net": "string name, string *input, BlobShape *input_shape, int32 *input_dim, bool force_backward, "
    "bool debug_info, Rule state, Layer *layer, OldLayer *layers",
    "Layer": "string name, string type, string *bottom, string *top, Phase phase, float *loss_weight, Learning *param, "
    "bool *propagate_down, Rule *include, Rule *exclude, "
    + ", ".join(f"{name}_parameter {name}_param" for name in _PARAMETERS),
    **{f"{name}_parameter": fields for name, fields in _PARAMETERS.items()},
    "OldLayer": "string *bottom:2, string *top:3, string name:4, Blob *blobs:6",
    "BlobShape": "int64 *dim:1",
    "Filler": "string type=constant, float value, float min, float max=1, float mean, float std=1, int32 sparse, "
    "VarianceNorm variance_norm",
    "Learning": "string name, float lr_mult, float decay_mult, ShareMode share_mode",
    "Nms": "float nms_threshold, int32 top_k, float eta",
    "Rule": "Phase phase, int32 level, int32 min_level, int32 max_level, string *stage, string *not_stage",
    "SaveOutput": "string output_directory, string output_name_prefix, string output_format, string label_map_file, "
    "string name_size_file, uint32 num_test_image",
    # Forks give a layer's options different numbers, but they all agree on these. Packed floats are read as bytes.
    "Weights": "OldLayer *layers:2, StoredLayer *layer:100",
    "StoredLayer": "string name:1, string *bottom:3, string *top:4, Blob *blobs:7",
    "Blob": "int32 num:1, int32 channels:2, int32 height:3, int32 width:4, bytes *data:5, BlobShape shape:7, "
    "bytes *double_data:8",
}
_ENUMS = {
    "CodeType": "CORNER=1 CENTER_SIZE=2 CORNER_SIZE=3",
    "Engine": "DEFAULT=0 CAFFE=1 CUDNN=2",
    "Operation": "PROD=0 SUM=1 MAX=2",
    "Phase": "TRAIN=0 TEST=1",
    "PoolMethod": "MAX=0 AVE=1 STOCHASTIC=2",
    "RoundMode": "CEIL=0 FLOOR=1",
    "ShareMode": "STRICT=0 PERMISSIVE=1",
    "VarianceNorm": "FAN_IN=0 FAN_OUT=1 AVERAGE=2",
}


@functools.cache
def message_class(name: str) -> Any:
    return require("google.protobuf.message_factory", "export").GetMessageClass(_pool().FindMessageTypeByName(name))


@functools.cache
def _pool() -> Any:
    descriptors = require("google.protobuf.descriptor_pb2", "export")
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for name, values in _ENUMS.items():
        enum = file.message_type.add(name=name).enum_type.add(
            name="Value"
        )  # Two enums have a MAX, so each has a scope.
        for label, number in (value.split("=") for value in values.split()):
            enum.value.add(name=label, number=int(number))
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for index, (kind, rest) in enumerate(map(str.split, fields.split(", ")), 1):
            rest, _, default = rest.partition("=")
            rest, _, number = rest.partition(":")
            field = message.field.add(name=rest.lstrip("*"), number=int(number or index), default_value=default or None)
            field.label = kinds.LABEL_REPEATED if rest.startswith("*") else kinds.LABEL_OPTIONAL
            if kind in _ENUMS or kind in _MESSAGES:
                field.type = kinds.TYPE_ENUM if kind in _ENUMS else kinds.TYPE_MESSAGE
                field.type_name = f".{kind}.Value" if kind in _ENUMS else f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = require("google.protobuf.descriptor_pool", "export").DescriptorPool()
    pool.Add(file)
    return pool


def label_of(message: Any, field: str) -> str:
    """The name of an enum field's value."""
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name
