import json

import pytest
import tokenizers
import transformers

from narrowcast.calibration.drivers import batches
from narrowcast.calibration.drivers.language import load_config
from narrowcast.calibration.drivers.text import Tokens
from narrowcast.calibration.drivers.tokenizer import Tokenizer
from narrowcast.checkpoint.source import open_source

from support import llama_config, llama_tensors, save
from tiny_language import IDS

TEMPLATE = "{% for turn in messages %}<{{ turn['role'] }}>{{ turn['content'] }}|{% endfor %}"


class Reader:
    """Reads files for a model with one token for each byte. Ids 256 to 258 start, end and pad a text."""

    def __init__(self, folder, template=TEMPLATE):
        bytewise = tokenizers.pre_tokenizers.ByteLevel
        letters = [*sorted(bytewise.alphabet()), "<s>", "</s>", "<pad>"]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
        backend.pre_tokenizer, backend.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
        specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        self._tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=template, **specials
        )
        config = llama_config(vocab_size=300, bos_token_id=256, eos_token_id=[257, 299])
        self._tokenizer.save_pretrained(save(folder / "model", llama_tensors(), config=config))
        self.folder, self._source = folder, open_source(folder / "model")
        self._config = load_config(self._source, False)

    def tokens(self, name, content=None):
        if content is not None:
            (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Tokens(self.folder / name, Tokenizer(self._source, self._config, False))

    def ids(self, name, content=None, most=10**7):
        return self.tokens(name, content)._first_ids(most)

    def text(self, name, content=None, most=10**7):
        """The tokens spelled out, with `^` for the one that starts a text."""
        return self._tokenizer.decode(self.ids(name, content, most)).replace("<s>", "^")


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    return Reader(tmp_path_factory.mktemp("reader"))


@pytest.fixture
def reader_with(tmp_path):
    """Makes a reader for another chat template."""
    return lambda template: Reader(tmp_path, template)


@pytest.fixture
def small_batches(monkeypatch):
    """Of one window each."""
    monkeypatch.setattr(batches, "_LEAST_BYTES", 0)
    monkeypatch.setattr(batches, "_BLOCK_SHARE", 0)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "ids.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()))
    return path


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), llama_tensors(layers=2), config=llama_config(layers=2))
