"""The published models: where their files are, and how to tell that they came whole."""

from typing import NamedTuple


class Remote(NamedTuple):
    urls: tuple[str, ...]  # tried in order
    sha256: tuple[str, ...]  # any of these
    max_bytes: int = 1 << 20

    @property
    def name(self) -> str:
        return self.urls[0].rpartition("/")[2]


_CFGS = "https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg"
_RELEASES = "https://github.com/AlexeyAB/darknet/releases/download"
_PJREDDIE = ("https://pjreddie.com/media/files", "https://data.pjreddie.com/files")
_FASTEST = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70"
    "/ModelZoo/yolo-fastest-1.1_coco"
)
_COCO = Remote((f"{_CFGS}/coco.names",), ("634a1132eb33f8091d60f2c346ababe8b905ae08387037aed883953b7329af84",))


def _model(
    name: str, cfgs: str, cfg_hash: str, homes: tuple[str, ...], size: int, *hashes: str
) -> dict[str, tuple[Remote, ...]]:
    weights = Remote(tuple(f"{home}/{name}.weights" for home in homes), hashes, size)
    return {name: (Remote((f"{cfgs}/{name}.cfg",), (cfg_hash,)), weights, _COCO)}


# Each has a cfg and weights, or an ONNX file, and then names. The authors give no checksums for the larger files:
# those are the ones that other projects pin, and two circulate for each YOLOv4.
PUBLISHED = {
    **_model(
        "yolo-fastest-1.1",
        _FASTEST,
        "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        (_FASTEST,),
        1_384_268,
        "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
    ),
    **_model(
        "yolov2",
        _CFGS,
        "57d85d77262c840b56ad5418faae4950d9c7727e0192fb70618eeaac26a19817",
        _PJREDDIE,
        203_934_260,
        "d9945162ed6f54ce1a901e3ec537bdba4d572ecae7873087bd730e5a7942df3f",
    ),
    **_model(
        "yolov3",
        _CFGS,
        "370c7b08d2350fd105a79af9b106c02217d659cd2a5c1e8319a65fa4ced610fa",
        _PJREDDIE,
        248_007_048,
        "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",
    ),
    **_model(
        "yolov3-tiny",
        _CFGS,
        "84eb7a675ef87c906019ff5a6e0effe275d175adb75100dcb47f0727917dc2c7",
        _PJREDDIE,
        35_434_956,
        "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
    ),
    **_model(
        "yolov4",
        _CFGS,
        "a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34",
        (f"{_RELEASES}/darknet_yolo_v3_optimal",),
        257_717_640,
        "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
        "8463fde6ee7130a947a73104ce73c6fa88618a9d9ecd4a65d0b38f07e17ec4e4",
    ),
    **_model(
        "yolov4-tiny",
        _CFGS,
        "f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e",
        (f"{_RELEASES}/darknet_yolo_v4_pre",),
        24_251_276,
        "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
        "037676f0d929c24e1bd9a0037fe30dc416fc26e0ca2a4491a44d024873316061",
    ),
    **_model(
        "yolov7-tiny",
        _CFGS,
        "9fbd49151721a52d23112717c0d66552363c899befb8920a7c6857f4d9d8ba46",
        (f"{_RELEASES}/yolov4",),
        24_967_560,
        "06be302b1564f2e2c3e1db1f5ec02477ac05d0ae82405a8c1b2b8e4111101b66",
    ),
    "yolox-nano": (
        Remote(
            ("https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.onnx",),
            ("c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",),
            3_659_407,
        ),
        _COCO,
    ),
}
FAMILY_OF = {"yolox-nano": "yolox"}  # for each ONNX file
NAMES = ("demo", *PUBLISHED)
