"""A model's tokenizer, as the metadata that llama.cpp reads."""

from typing import Any

import msgspec
import numpy as np

from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.gguf import vocabulary as words
from narrowcast.layouts.gguf.metadata import parse
from narrowcast.layouts.gguf.vocabulary import AddedToken, TokenId, Vocabulary

_MODEL_KEY = "tokenizer.ggml.model"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_CONFIG = "tokenizer_config.json"


class _Template(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[str, AddedToken] = {}
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | list[_Template] | None = None
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None


def _inherited(source: ModelFiles) -> dict[str, Any]:
    """The tokenizer of a source that is itself GGUF."""
    model = source.metadata.get(_MODEL_KEY)
    if not isinstance(model, str) or model in ("none", "no_vocab"):
        return {}
    return {key: value for key, value in source.metadata.items() if key.startswith("tokenizer.")}


def has_tokenizer(source: ModelFiles) -> bool:
    return bool(_inherited(source)) or "tokenizer.json" in source.by_name or "tokenizer.model" in source.by_name


def tokenizer_metadata(source: ModelFiles, size: int | None) -> dict[str, Any]:
    """`size` is the height of the embedding, which the list of tokens must match."""
    if not has_tokenizer(source):
        return {_MODEL_KEY: "none"}
    if inherited := _inherited(source):
        return inherited
    config = parse(source.document(_CONFIG) or {}, _TokenizerConfig, f"{source.label}/{_CONFIG}")
    vocabulary = _vocabulary(source, config)
    tokens, kinds = vocabulary.tokens, vocabulary.kinds
    size = size or len(tokens)
    if max(tokens, default=size) >= size:
        raise InvalidValueError(
            f"{source.label}: Its tokenizer has ids up to {max(tokens, default=0)}, but its embedding has {size} rows. "
            "Put the model's own tokenizer beside it."
        )

    values: dict[str, Any] = {
        "model": "gpt2" if vocabulary.scores is None else "llama",
        "pre": vocabulary.pre,
        "tokens": [tokens.get(number, f"[PAD{number}]") for number in range(size)],
        "token_type": np.array(
            [kinds.get(n, words.NORMAL if n in tokens else words.UNUSED) for n in range(size)], "i4"
        ),
    }
    if vocabulary.scores is None:
        values["merges"] = vocabulary.merges
    else:
        values["scores"] = np.array([vocabulary.scores.get(number, -1000.0) for number in range(size)], "f4")
        values["add_space_prefix"] = vocabulary.space_prefix and config.add_prefix_space is not False
    values |= _special_tokens(vocabulary, config, source)
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | _chat_templates(source, config)


def _vocabulary(source: ModelFiles, config: _TokenizerConfig) -> Vocabulary:
    files = source.by_name
    vocabulary = words.read_json(files["tokenizer.json"]) if "tokenizer.json" in files else None
    # SentencePiece's own file has the true scores. Beside a byte-level tokenizer, that name is another format's.
    if vocabulary is None or (vocabulary.scores is not None and "tokenizer.model" in files):
        derived, vocabulary = vocabulary, words.read_sentencepiece(files["tokenizer.model"])
        if derived:
            vocabulary.added, vocabulary.frame = derived.added, derived.frame
            vocabulary.space_prefix = derived.space_prefix
            vocabulary.tokens = derived.tokens

    listed = parse(source.document("added_tokens.json") or {}, dict[str, TokenId], f"{source.label}/added_tokens.json")
    added = [AddedToken(text, number) for text, number in listed.items()]
    for key, token in config.added_tokens_decoder.items():
        number = parse(int(key) if key.isdecimal() and len(key) < 12 else key, int, f"{source.label}/{_CONFIG}")
        added.append(AddedToken(token.content, number, token.special))
    for token in (*added, *vocabulary.added):
        is_spaced = vocabulary.scores is not None and not token.special
        vocabulary.tokens[token.id] = token.content.replace(words.SPACE, " ") if is_spaced else token.content
        if vocabulary.kinds.get(token.id) != words.UNKNOWN:
            # llama.cpp wants markers such as <|fim_prefix|> to be control tokens, whatever the tokenizer says.
            is_marker = token.content.startswith("<|") and token.content.endswith("|>")
            vocabulary.kinds[token.id] = words.CONTROL if token.special or is_marker else words.USER_DEFINED
    return vocabulary


def _special_tokens(vocabulary: Vocabulary, config: _TokenizerConfig, source: ModelFiles) -> dict[str, Any]:
    numbers = {text: number for number, text in vocabulary.tokens.items()}
    framing = dict(zip(("bos", "eos"), vocabulary.frame or (None, None), strict=True))
    values: dict[str, Any] = {}
    for role, key in _ROLES.items():
        token = framing.get(role) or getattr(config, f"{role}_token")
        declared = source.config.get(f"{role}_token_id")
        declared = declared[0] if isinstance(declared, list) and declared else declared
        number = numbers.get(token.content if isinstance(token, AddedToken) else token, declared)
        if type(number) is int and number in vocabulary.tokens:
            values[f"{key}_token_id"] = number
    if vocabulary.frame:
        return values | {f"add_{role}_token": token is not None for role, token in framing.items()}
    return values | {"add_bos_token": config.add_bos_token is not False, "add_eos_token": bool(config.add_eos_token)}


def _chat_templates(source: ModelFiles, config: _TokenizerConfig) -> dict[str, Any]:
    given = config.chat_template or []
    templates = {"default": given} if isinstance(given, str) else {item.name: item.template for item in given}
    for name, file in source.by_name.items():
        if name == "chat_template.jinja" or (name.startswith("additional_chat_templates/") and name.endswith(".jinja")):
            key = name.partition("/")[2].removesuffix(".jinja") or "default"
            templates[key] = words.contents(file).decode(errors="replace")
    values: dict[str, Any] = {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): text for name, text in templates.items()
    }
    if others := [name for name in templates if name != "default"]:
        values["tokenizer.chat_templates"] = others
    return values
