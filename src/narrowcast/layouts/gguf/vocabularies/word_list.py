"""BERT's vocab.txt."""

from narrowcast.containers.gguf import WORDPIECE
from narrowcast.io.file import SourceFile
from narrowcast.layouts.gguf.vocabularies.vocabulary import AddedToken, Frame, Vocabulary, contents


def read_word_list(file: SourceFile) -> Vocabulary:
    """With the special tokens that transformers gives every BERT tokenizer."""
    lines = contents(file).decode(errors="replace").removesuffix("\n").split("\n")
    tokens = {number: line.removesuffix("\r") for number, line in enumerate(lines)}
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    added = [AddedToken(text, number, special=True) for number, text in tokens.items() if text in special]
    frame, settings = Frame(("[CLS]",), ("[SEP]",), ("[SEP]",)), {"normalizer.lowercase": True}
    return Vocabulary(WORDPIECE, tokens, settings=settings, unknown="[UNK]", added=added, frame=frame)
