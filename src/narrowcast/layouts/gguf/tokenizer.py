"""A model's tokenizer, as the metadata that llama.cpp reads."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from narrowcast.containers import gguf
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError, some_of
from narrowcast.layouts.gguf.metadata import parse
from narrowcast.layouts.gguf.pre_tokenizers import name_for
from narrowcast.layouts.gguf.vocabularies import vocabulary as words
from narrowcast.layouts.gguf.vocabularies.sentencepiece_model import read_sentencepiece, read_unigram
from narrowcast.layouts.gguf.vocabularies.tekken import read_tekken
from narrowcast.layouts.gguf.vocabularies.tokenizer_json import TokenizerJson
from narrowcast.layouts.gguf.vocabularies.vocabulary import AddedToken, Frame, TokenId, Vocabulary
from narrowcast.layouts.gguf.vocabularies.word_list import read_word_list
from narrowcast.models.diffusion.encoder_files import tokenizer_bytes
from narrowcast.models.diffusion.encoders import SENTENCEPIECE, TEKKEN

_PREFIX = "tokenizer.ggml."
_CONFIG, _JSON, _PROTO, _WORD_LIST = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.txt"
# transformers' name for each role, and llama.cpp's, in its spelling.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_ROLES |= {"eot": "eot", "eom": "eom"}
# Roles that no file of these models states, by how `model_type` starts. Without `eot`, a chat's turn does not end.
_UNSTATED = {
    "glm": {"eos": "<|endoftext|>", "unk": "<|endoftext|>", "bos": "<|endoftext|>", "eot": "<|user|>"},
    **{start: {"bos": "[gMASK]", "eom": "<|observation|>"} for start in ("glm4_moe", "glm4v_moe", "glm_moe")},
    "llama": {"eot": "\u2581<EOT>"},
}
# Markers that some tokenizers do not call special, and that llama.cpp should neither print nor find in a user's text.
_MARKER = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4 has an algorithm of its own in llama.cpp, whose chat parser needs these special tokens printed.
_GEMMA4 = "gemma4"
_PRINTED = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
_ADDED_SCORE, _UNUSED_SCORE = -1000.0, -10000.0
# llama.cpp has special tokens take up the blanks after them only in a model that is named so, and then needs these.
_STRIPPING_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_NOT_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}


class _Template(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[str, AddedToken] = {}
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: Any = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    chat_template: str | list[_Template] | None = None
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    cls_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None

    def token(self, role: str) -> str | None:
        token = getattr(self, f"{role}_token", None)
        return token.content if isinstance(token, AddedToken) else token


def _inherited(source: ModelFiles) -> dict[str, Any]:
    """The tokenizer of a source that is itself GGUF."""
    model = source.metadata.get(gguf.TOKENIZER_KEY)
    if not isinstance(model, str) or model in gguf.NO_VOCABULARY:
        return {}
    return {key: value for key, value in source.metadata.items() if key.startswith("tokenizer.")}


def _model_type(source: ModelFiles) -> str:
    return str(_setting(source, "model_type") or "")


def _setting(source: ModelFiles, key: str) -> Any:
    inner = source.config.get("text_config")
    value = source.config.get(key)
    return inner.get(key) if value is None and isinstance(inner, dict) else value


def _config(source: ModelFiles) -> _TokenizerConfig:
    return parse(source.document(_CONFIG) or {}, _TokenizerConfig, f"{source.label}/{_CONFIG}")


def has_tokenizer(source: ModelFiles) -> bool:
    has_word_list = _WORD_LIST in source.by_name and _model_type(source) == "bert"  # others cut its words otherwise
    return bool(_inherited(source)) or _JSON in source.by_name or _PROTO in source.by_name or has_word_list


def tokenizer_metadata(source: ModelFiles, size: int | None) -> dict[str, Any]:
    """`size` is the height of the embedding, which the list of tokens must match."""
    if not has_tokenizer(source):
        return {gguf.TOKENIZER_KEY: "none"}
    if inherited := _inherited(source):
        return inherited
    config = _config(source)
    vocabulary = _vocabulary(source, config)
    if size and max(vocabulary.tokens, default=0) >= size:
        raise InvalidValueError(
            f"{source.label}: Its tokenizer has ids up to {max(vocabulary.tokens)}, but its embedding has {size} rows. "
            "Put the model's own tokenizer beside it."
        )
    _add_tokens(vocabulary, config, source, size)
    size = size or max(vocabulary.tokens, default=-1) + 1

    values = _tables(vocabulary, size, source) | vocabulary.settings | _special_tokens(vocabulary, config, source)
    if isinstance(config.clean_up_tokenization_spaces, bool):
        values["clean_spaces"] = config.clean_up_tokenization_spaces
    if vocabulary.algorithm in (gguf.WORDPIECE, gguf.UNIGRAM) or "type_vocab_size" in source.config:
        values["token_type_count"] = parse(source.config.get("type_vocab_size", 1), TokenId, source.label)
    if vocabulary.algorithm == _GEMMA4:
        values["add_bos_token"] = True  # llama.cpp adds it whatever the file says
        if banned := (source.document("generation_config.json") or {}).get("suppress_tokens"):
            values["suppress_tokens"] = np.array(parse(banned, list[TokenId], source.label), "i4")
    return {_PREFIX + key: value for key, value in values.items()} | _chat_templates(source, config)


def t5_tokenizer(source: ModelFiles, size: int) -> tuple[dict[str, Any], list[str]]:
    """The keys and the warnings, from SentencePiece's own file. ComfyUI-GGUF makes that again, so no piece changes."""
    found = tokenizer_bytes(source, SENTENCEPIECE)
    if found is None:
        return {}, []
    vocabulary = read_unigram(*found)
    if len(vocabulary.tokens) > size:
        raise InvalidValueError(
            f"{found[0]}: It has {len(vocabulary.tokens)} pieces, but the embedding has {size} rows. "
            "Give the model's own tokenizer."
        )
    for token in _added_tokens(source):
        if len(vocabulary.tokens) <= token.id < size and token.content not in vocabulary.tokens.values():
            vocabulary.added.append(token)
    for token in vocabulary.added:
        vocabulary.tokens[token.id] = token.content
        vocabulary.kinds[token.id] = words.CONTROL if token.special else words.USER_DEFINED
    values = _tables(vocabulary, size, source) | vocabulary.settings | {"add_bos_token": False, "add_eos_token": True}
    warnings = []
    if words.BYTE in vocabulary.kinds.values():
        warnings.append("This tokenizer spells rare characters in bytes. ComfyUI-GGUF does so too; llama.cpp does not.")
    return {_PREFIX + key: value for key, value in values.items()}, warnings


def tekken_tokenizer(source: ModelFiles, size: int) -> dict[str, Any]:
    found = tokenizer_bytes(source, TEKKEN)
    if found is None:
        return {}
    vocabulary = read_tekken(*found, size)
    return {_PREFIX + key: value for key, value in (_tables(vocabulary, size, source) | vocabulary.settings).items()}


def _vocabulary(source: ModelFiles, config: _TokenizerConfig) -> Vocabulary:
    files = source.by_name
    if _JSON in files:
        vocabulary = TokenizerJson(files[_JSON]).vocabulary()
    else:
        vocabulary = read_sentencepiece(files[_PROTO]) if _PROTO in files else read_word_list(files[_WORD_LIST])

    if vocabulary.algorithm == gguf.SENTENCEPIECE and vocabulary.merges and _model_type(source).startswith(_GEMMA4):
        vocabulary.algorithm, vocabulary.scores = _GEMMA4, dict.fromkeys(vocabulary.tokens, _ADDED_SCORE)
    elif vocabulary.algorithm == gguf.SENTENCEPIECE:
        # SentencePiece's own file has the true scores. Beside a byte-level tokenizer, that name is another format's.
        if _JSON in files and _PROTO in files:
            own = read_sentencepiece(files[_PROTO])
            vocabulary.scores, vocabulary.kinds = own.scores, own.kinds
        vocabulary.merges = None
        if config.add_prefix_space is False:
            vocabulary.settings["add_space_prefix"] = False
    elif vocabulary.algorithm == gguf.WORDPIECE:  # transformers puts these before the tokenizer's own
        stated = {"normalizer.lowercase": config.do_lower_case, "normalizer.strip_accents": config.strip_accents}
        vocabulary.settings |= {key: value for key, value in stated.items() if value is not None}
    return vocabulary


def _listed_tokens(source: ModelFiles, config: _TokenizerConfig) -> list[AddedToken]:
    """The added tokens that files other than tokenizer.json list."""
    listed = parse(source.document("added_tokens.json") or {}, dict[str, TokenId], f"{source.label}/added_tokens.json")
    added = [AddedToken(text, number) for text, number in listed.items()]
    for key, token in config.added_tokens_decoder.items():
        number = parse(int(key) if key.isdecimal() and len(key) < 12 else key, TokenId, f"{source.label}/{_CONFIG}")
        added.append(msgspec.structs.replace(token, id=number))
    return added


def _add_tokens(vocabulary: Vocabulary, config: _TokenizerConfig, source: ModelFiles, size: int | None) -> None:
    """One with no row in the embedding is left out, as is the image token of a Gemma 3 that has no tower."""
    tokens, kinds, algorithm = vocabulary.tokens, vocabulary.kinds, vocabulary.algorithm
    listed = _listed_tokens(source, config)
    restated = {token.id for token in listed}
    for token in (*listed, *vocabulary.added):
        if size and token.id >= size:
            continue
        tokens[token.id] = token.content
        is_own = kinds.get(token.id) in (words.UNKNOWN, words.CONTROL) and token.id not in restated
        if (is_own and algorithm == gguf.SENTENCEPIECE) or (algorithm, kinds.get(token.id)) == (
            gguf.UNIGRAM,
            words.UNKNOWN,
        ):
            continue
        is_control = token.special or _MARKER.fullmatch(token.content)
        is_printed = algorithm == _GEMMA4 and token.content in _PRINTED
        kinds[token.id] = words.CONTROL if is_control and not is_printed else words.USER_DEFINED
        if vocabulary.scores is not None and algorithm != gguf.UNIGRAM:
            vocabulary.scores[token.id] = _ADDED_SCORE


def _tables(vocabulary: Vocabulary, size: int, source: ModelFiles) -> dict[str, Any]:
    algorithm, numbers = vocabulary.algorithm, range(size)
    kinds = [vocabulary.kinds.get(n, words.NORMAL) if n in vocabulary.tokens else words.UNUSED for n in numbers]
    tokens = [vocabulary.tokens.get(number, f"[PAD{number}]") for number in numbers]
    if algorithm == gguf.WORDPIECE:
        tokens = _with_marked_starts(tokens, kinds)
    elif algorithm == gguf.SENTENCEPIECE:  # llama.cpp looks for these before it replaces spaces
        for number in numbers:
            if kinds[number] == words.USER_DEFINED:
                tokens[number] = tokens[number].replace(words.SPACE, " ")
    if len(set(tokens)) < size:
        raise InvalidValueError(
            f"{source.label}: Its tokenizer has the token {Counter(tokens).most_common(1)[0][0]!r} twice, which "
            "llama.cpp cannot load. Rename one of them."
        )

    values: dict[str, Any] = {"model": algorithm, "tokens": tokens, "token_type": np.array(kinds, "i4")}
    if algorithm != _GEMMA4:
        values["pre"] = name_for(vocabulary.pre, _model_type(source))
    if vocabulary.scores is not None:
        values["scores"] = np.array([vocabulary.scores.get(number, _UNUSED_SCORE) for number in numbers], "f4")
    if vocabulary.merges is not None:
        values["merges"] = vocabulary.merges
    return values


def _with_marked_starts(tokens: list[str], kinds: list[int]) -> list[str]:
    """WordPiece marks the pieces that go on with a word, and llama.cpp those that start one."""
    endings = {text[2:] for text in tokens if text.startswith("##")}
    marked = []
    for text, kind in zip(tokens, kinds, strict=True):
        if kind != words.NORMAL and text not in endings:
            marked.append(text)
        else:
            marked.append(text[2:] if text.startswith("##") else words.SPACE + text)
    return marked


def _special_tokens(vocabulary: Vocabulary, config: _TokenizerConfig, source: ModelFiles) -> dict[str, Any]:
    numbers: dict[str | None, int] = {text: number for number, text in vocabulary.tokens.items()}
    frame = vocabulary.frame or Frame()
    named = {role: config.token(role) for role in _ROLES}
    named["bos"] = next(iter(frame.before), None) or named["bos"] or config.token("cls")
    named["eos"] = named["eos"] or named["sep"]
    if frame.after and frame.after[-1] != named["eos"]:  # llama.cpp can put only `eos` there
        named["eos"], named["eot"] = frame.after[-1], named["eos"]
    if vocabulary.algorithm == gguf.WORDPIECE and frame.after:  # where it puts `sep`
        named["sep"] = frame.after[-1]
    unstated: dict[str, str | None] = {"unk": vocabulary.unknown}
    for start, tokens in _UNSTATED.items():
        unstated |= tokens if _model_type(source).startswith(start) else {}

    values: dict[str, Any] = {}
    for role, key in _ROLES.items():
        declared = _setting(source, f"{role}_token_id")
        first = declared[0] if isinstance(declared, list) and declared else None
        for number in (numbers.get(named[role]), declared, numbers.get(unstated.get(role)), first):
            if type(number) is int and number in vocabulary.tokens:
                values.setdefault(f"{key}_token_id", number)
    if vocabulary.frame is None:
        return values | {
            "add_bos_token": config.add_bos_token is not False,
            "add_eos_token": bool(config.add_eos_token),
        }

    values |= {"add_bos_token": bool(frame.before), "add_eos_token": bool(frame.after)}
    if frame.between:  # between the texts of a pair llama.cpp puts `eos` if it ends a text, and then `sep` if told to
        further = frame.between[len(frame.after) :]
        values["add_sep_token"] = bool(further) and further[-1] in (named["sep"], named["eos"])
        if values["add_sep_token"] and further[-1] in numbers:
            values["seperator_token_id"] = numbers[further[-1]]
    return values


def _chat_templates(source: ModelFiles, config: _TokenizerConfig) -> dict[str, Any]:
    given = config.chat_template
    if "chat_template.jinja" not in source.by_name and (of_processor := source.document("chat_template.json")):
        given = parse(of_processor, _TokenizerConfig, f"{source.label}/chat_template.json").chat_template or given
    templates = {"default": given} if isinstance(given, str) else {item.name: item.template for item in given or ()}
    for name, file in source.by_name.items():
        if name == "chat_template.jinja" or (name.startswith("additional_chat_templates/") and name.endswith(".jinja")):
            key = name.partition("/")[2].removesuffix(".jinja") or "default"
            templates[key] = words.contents(file).decode(errors="replace").replace("\r\n", "\n")
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name and text}
    values: dict[str, Any] = {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): text for name, text in templates.items()
    }
    if others := [name for name in templates if name != "default"]:
        values["tokenizer.chat_templates"] = others
    return values


def _added_tokens(source: ModelFiles) -> list[AddedToken]:
    if _JSON in source.by_name:
        return TokenizerJson(source.by_name[_JSON]).added
    return _listed_tokens(source, _config(source)) if has_tokenizer(source) else []


def _strips_as_phi3(added: list[AddedToken]) -> bool:
    stripping = {token.content for token in added if token.rstrip}
    return "</s>" in stripping and {token.content for token in added} - stripping == _NOT_STRIPPING


def fitting_name(name: str, source: ModelFiles) -> str:
    """llama.cpp treats blanks by the model's name. So it has "Phi-3" in it where that is right, and only there."""
    if not _strips_as_phi3(_added_tokens(source)):
        return _STRIPPING_NAME.sub(r"\1 \2", name)
    name = re.sub(r"(phi) (3)", r"\1-\2", name, flags=re.IGNORECASE)
    return name if _STRIPPING_NAME.search(name) else f"{name} (Phi-3)"


def tokenizer_warnings(source: ModelFiles, metadata: Mapping[str, Any]) -> Iterator[str]:
    """Where llama.cpp, given this metadata, will not give the tokenizer's own ids."""
    if _inherited(source) or not has_tokenizer(source):
        return
    document = TokenizerJson(source.by_name[_JSON]) if _JSON in source.by_name else None
    added = document.added if document else _added_tokens(source)
    size, mask = len(metadata.get(f"{_PREFIX}tokens", ())), metadata.get(f"{_PREFIX}mask_token_id")
    if beyond := [token.content for token in added if token.id >= size]:
        yield f"These tokens have no row in the embedding, and are left out: {some_of(beyond)}."
    stripping = [token.content for token in added if (token.lstrip or token.rstrip) and token.id != mask]
    if stripping and not _strips_as_phi3(added):
        yield f"The tokenizer drops blanks beside {some_of(stripping)}, and llama.cpp does not. Put none there."
    if False in (metadata.get(f"{_PREFIX}normalizer.{key}") for key in ("lowercase", "strip_accents")):
        yield "This tokenizer keeps capitals or accents. Use a recent llama.cpp, since older ones remove both."
    if document is None:
        return
    if lost := [*document.frame.before[1:], *document.frame.after[:-1]]:
        yield f"llama.cpp adds one token at each end of a text. Outside a chat, write {some_of(lost)} yourself."
    if differing := document.words_cut_otherwise():
        yield f"llama.cpp cuts {len(differing):,} words otherwise than the tokenizer does: {some_of(differing)}."
