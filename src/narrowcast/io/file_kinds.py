"""What a file in a model's folder is, as far as its name tells."""

import re

TRAINING = "training state"
SECOND_COPY = "another copy of the weights"
QUANTIZATION = "describes the source's quantization"
RECIPE = "the recipe that made the source"
CHECKSUM = "a checksum or signature, which the new files would not match"
PRIVATE = "hidden, or may hold secrets"
LEFTOVER = "a backup or an unfinished download"
DATA_SET = "a data set"

TRANSFORMS_FILE = "narrowcast-transforms.json"

_OTHER_RUNTIMES = "onnx|onnx_data|onnx[.]data|ort|gguf|ggml|llamafile|tflite|task|litertlm|pte|engine|nemo|keras"
_WEIGHT_ENDINGS = f"safetensors|sft|bin|pth?|ckpt|h5|msgpack|ot|np[yz]|pkl|pickle|pt2|pdparams|{_OTHER_RUNTIMES}"

# Each is searched for in "/" + the relative name, in any letter case. The first match gives the reason.
_LEFT_BEHIND = {
    PRIVATE: (
        r"/\.(?!gitattributes$)",
        r"/(__pycache__|node_modules|venv|__MACOSX)/",
        r"/(id_(rsa|ed25519|ecdsa)[^/]*|(hf_|access_|api_)?token(\.\w+)?|api_?keys?(\.\w+)?|credentials(\.\w+)?|secrets?\.\w+|Thumbs\.db|desktop\.ini)$",
        r"(\.(env|pem|key|p12|pfx)|/service[-_]account[^/]*\.json)$",
    ),
    TRAINING: (
        r"/((tmp-)?checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?\d+[^/]*/",
        r"/((last|best|final)[-_]checkpoint|checkpoint[-_](last|best|final)|runs|wandb|mlruns|(lightning_)?logs)/",
        r"/(optimizer|optim|scheduler|scaler|sampler|rng_state|random_states?)([-_.][^/]*)?\.(pth?|bin|pkl|safetensors)$",
        r"/(trainer_state\.json|trainer_log\.jsonl|latest|zero_to_fp32\.py|events\.out\.tfevents[^/]*)$",
        r"(_(optim|model)_states\.pt|\.distcp|\.log|/nohup\.out)$",
    ),
    CHECKSUM: (
        r"\.(md5|sha\d*|(md5|sha\d*)sums?|blake\w+|crc|sfv|chk|sig|asc|minisig|p7s|sigstore(\.json)?|torrent)$",
        r"/([^/]*[-_.])?((md5|sha\d+|b2|b3)(sums?)?|checksums?|hashes)(\.(txt|json|lst))?$",
    ),
    LEFTOVER: (
        r"(\.(bak|backup|old|orig|tmp|swp|lock|part|partial|incomplete|aria2|crdownload|download)|~)$",
        r"\.(safetensors|gguf|bin|pth?|ckpt)[._-](?![^/]*\.(json|md|txt)$)[^/]*$(?<!\.json)(?<!\.bin)(?<!\.safetensors)",
    ),
    SECOND_COPY: (
        r"^/(original|onnx|openvino|coreml|metal)/",
        r"\.(mlpackage|mlmodelc)/",
        rf"/(?![^/]*(tokenizer|vae|campplus|speaker))[^/]*\.({_OTHER_RUNTIMES}|ckpt|mlmodel)$",
        r"^/(consolidated|(diffusion_)?(pytorch_|tf_|flax_|rust_|openvino_)?model|quant_model_weights?)"
        r"([-.][^/]*)?\.(safetensors|bin|pth?|h5|msgpack|ot|xml|index[^/]*\.json)$",
    ),
    QUANTIZATION: (r"^/(hf_quant_config|quant(ize|ization)?_config|quant_model_description[^/]*)\.json$",),
    RECIPE: (r"^/(narrowcast-recipe\.json|recipe\.yaml)$",),
    DATA_SET: (
        r"(?<!tokenizer)\.(jsonl|parquet|arrow)(\.gz|\.zst)?$",
        r"/(train|val|valid|validation|test|dev|(\w+_)?data(set)?)\.(json|csv|tsv)$",
    ),
}
_REASONS = {reason: re.compile("|".join(patterns), re.IGNORECASE) for reason, patterns in _LEFT_BEHIND.items()}

_WEIGHTS = re.compile(rf"\.({_WEIGHT_ENDINGS})$", re.IGNORECASE)

# What loaders read beside the weights.
_SETTINGS = re.compile(
    r"(config|model_index|modules|tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template|normalizer)\.json"
    r"|params\.json"
    r"|(generation|tokenizer|processor|(video_)?preprocessor|scheduler|sentence_bert)_config\.json"
    r"|config_sentence_transformers\.json|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(vocab|merges)\.txt|tokenizer\.model(\.v\w+)?|(spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model"
    r"|[^/]+\.(tiktoken|spm)"
)
_CODE = re.compile(r"(modeling|configuration|tokenization|((image|video)_)?processing|feature_extraction)\w*\.py")


def why_left_behind(name: str) -> str | None:
    """Why a file that is not read as weights is not copied either. A folder's name ends in a slash."""
    for reason, pattern in _REASONS.items():
        if pattern.search(f"/{name}"):
            return reason
    return None


def may_hold_weights(name: str) -> bool:
    return _WEIGHTS.search(name) is not None


def is_setting(name: str) -> bool:
    """Whether a file beside the weights is a config, or a part of the tokenizer."""
    return _SETTINGS.fullmatch(name) is not None


def is_model_code(name: str) -> bool:
    return _CODE.fullmatch(name) is not None
