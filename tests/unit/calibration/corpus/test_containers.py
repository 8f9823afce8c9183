import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import narrowcast as nc
from narrowcast.calibration.corpus import json_stream

TEXTS = ['A "narrow" café, open; all\tday', "Two\nlines", "Last"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
EXPECTED = "".join(f"^{text}" for text in TEXTS)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def delimited(records, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def parquet(records, **options):
    pq.write_table(pa.Table.from_pylist(records), sink := io.BytesIO(), **options)
    return sink.getvalue()


def arrow(records, new=pa.ipc.new_stream):
    table = pa.Table.from_pylist(records)
    with new(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue()


def noise(count):
    generator = random.Random(0)
    return [{"text": generator.randbytes(100).hex()} for _ in range(count)]


CONTAINERS = {
    "lines.jsonl": lines(RECORDS),
    "lines.json": lines(RECORDS),
    "lines.txt": lines(RECORDS),
    "joined.jsonl": b"\xef\xbb\xbf" + lines(RECORDS[:1]) + b"\r\n\xef\xbb\xbf" + lines(RECORDS[1:]),
    "strings.jsonl": lines(TEXTS),
    "array.json": json.dumps(RECORDS).encode(),
    "array": json.dumps(RECORDS, indent=2).encode(),
    "nan.json": json.dumps([record | {"score": float("nan")} for record in RECORDS]).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "strings": json.dumps(TEXTS, indent=1).encode(),
    "pretty.jsonl": "".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "wrapped.json": json.dumps({"labels": ["a"], "test": ["no"], "train": RECORDS}, indent=2).encode(),
    "named.json": json.dumps({"version": 1, "tags": ["a"], "reviews": RECORDS}).encode(),
    "columns.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}).encode(),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}).encode(),
    "comma.csv": delimited(RECORDS),
    "EXCEL.CSV": b"\xef\xbb\xbf" + delimited(RECORDS, ";").replace(b"Two\n", b"Two\r\n") + b";\r\n",
    "titled.csv": b"sep=;\r\nMy texts;\r\n\r\n" + delimited(RECORDS, ";").replace(b"text", b"Text "),
    "joined.csv": delimited(RECORDS[:1]) + delimited(RECORDS[1:]),
    "column.csv": delimited([{"text": text} for text in TEXTS]),
    "tabs.tsv": delimited(RECORDS, "\t"),
    "table.parquet": parquet(RECORDS),
    "table.parquet.gzip": parquet(RECORDS, compression="gzip"),
    "data.arrow": arrow(RECORDS),
    "table.feather": arrow(RECORDS, pa.ipc.new_file),
    "unpacked.csv.gz": delimited(RECORDS),
}
COMPRESSIONS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_tokens(name, reader):
    assert reader.text(name, CONTAINERS[name]) == EXPECTED


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_any_container_may_be_compressed(suffix, reader):
    compress = COMPRESSIONS[suffix]
    for name in ("lines.jsonl", "array", "EXCEL.CSV", "table.parquet", "data.arrow", "table.feather"):
        assert reader.text(f"{name}.{suffix}", compress(CONTAINERS[name])) == EXPECTED, name
    assert reader.text(f"plain.txt.{suffix}", compress(b"In two ") + compress(b"members")) == "^In two members"


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
@pytest.mark.parametrize("name", ["lines.jsonl", "table.parquet"])
def test_a_pipe_is_read(name, reader):
    output, entry = os.pipe()
    os.write(entry, CONTAINERS[name])
    os.close(entry)
    with open(output):
        assert reader.text(f"/dev/fd/{output}") == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "[1] Smith, 1999.\n[2] Jones",
        "[1]\n[2]\nNotes",
        "[Chorus]\nLa la",
        '["Hello"] she said',
        '{"quoted" remark} and more',
        '{"text": "hi"} is what you send',
        '{"name": "narrow"}\n\nThis file names the package.',
        "{{Infobox}}",
        "[" * 5000,
        "PAR1 is a receptor",
        "BZh9 is a word",
        "text,label\nno suffix,1",
    ],
    ids=lambda text: text[:12],
)
def test_prose_that_opens_like_a_container_is_plain_text(text, reader):
    assert reader.text("prose.txt", text) == f"^{text}"


def test_json_is_the_same_wherever_a_read_ends(reader, monkeypatch):
    record = '{"a": [-1.5e+10, true, null, -Infinity], "text": "\\u00e9\\ud83d\\ude00\\"\\\\"}'
    for size in range(1, 20):
        monkeypatch.setattr(json_stream, "_READ_CHARACTERS", size)
        records = json_stream.json_records(io.StringIO(f"[ {record} ,\n{record}]\n[123, 45]"))
        places = ["record 1 on line 1", "record 2 on line 2", "line 3"]
        assert list(records) == list(zip(places, [json.loads(record)] * 2 + [[123, 45]], strict=True))


def test_cells_that_are_long_or_not_quoted(reader):
    limit = csv.field_size_limit()
    assert reader.text("long.csv", "id,text\n1," + "a" * 140_000, most=3) == "^aa"
    assert csv.field_size_limit() == limit
    assert reader.text("glue.tsv", 'sentence\tlabel\n"No," he said\t0\nYes\t1\n') == '^"No," he said^Yes'
    assert reader.text("column.csv", "text\nOne, two; three\n") == "^One, two; three"


def test_the_blank_rows_of_wikitext_are_passed_over(reader):
    rows = [{"text": text} for text in ["", " = Title = \n", "", "", " Body . \n", ""]]
    for name, content in (("wiki.parquet", parquet(rows)), ("wiki.jsonl", lines(rows)), ("wiki.csv", delimited(rows))):
        assert reader.text(name, content) == "^ = Title = \n^ Body . \n"


def test_only_the_start_of_a_large_file_is_read(reader):
    records = noise(3000)
    table = parquet(records, row_group_size=500)
    spoiled = {
        "large.jsonl": lines(records)[:-999] + b"\xff",
        "large.json": json.dumps(records).encode()[:-999],
        "large.csv": delimited(records) + b'"\xff',
        "large.jsonl.gz": gzip.compress(lines(records), 1)[:-999],
        "large.arrow": arrow(records)[:-999],
        "large.parquet": table[:300_000] + bytes(200_000) + table[500_000:],
    }
    for name, content in spoiled.items():
        assert reader.text(name, content, most=201) == "^" + records[0]["text"], name


def archive(kind):
    sink = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(sink, "w") as file:
            file.writestr("a.txt", "words")
    else:
        with tarfile.open(fileobj=sink, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return sink.getvalue()


DAMAGED = {
    "cut.jsonl.gz": (gzip.compress(lines(noise(9)))[:-99], "Its gzip data is cut or damaged"),
    "spoiled.txt.gz": (gzip.compress(b"words")[:10] + b"\xff" * 20, "Its gzip data is cut or damaged"),
    "cut.csv.bz2": (bz2.compress(delimited(noise(9)))[:-99], "Its bzip2 data is cut or damaged"),
    "cut.txt.xz": (COMPRESSIONS["xz"](lines(noise(9)))[:-99], "Its xz data is cut or damaged"),
    "cut.jsonl.zst": (COMPRESSIONS["zst"](lines(noise(9)))[:-99], "Its Zstandard data is cut or damaged"),
    "cut.parquet": (parquet(RECORDS)[:-9], "Its Parquet data is cut or damaged"),
    "page.parquet": (b"<html>Not found</html>", "Its Parquet data is cut or damaged"),
    "cut.arrow": (arrow(RECORDS)[:-30], "Its Arrow data is cut or damaged"),
    "offsets.arrow": (arrow(RECORDS).replace(b"\x1f\0\0\0", b"\x1f\0\0\x7f"), "Its Arrow data is cut or damaged"),
    "other.parquet": (parquet([{"review": "Good"}]), r"It has no text under the keys \['review'\]"),
    "null.parquet": (parquet([*RECORDS, {"text": None}]), "row 4: It has no text"),
    "pointer.jsonl.gz": (b"version https://git-lfs.github.com/spec/v1\n", "It is a Git LFS pointer"),
    "book.xlsx": (archive("zip"), "It is a ZIP archive or a workbook"),
    "all.tar.gz": (archive("tar"), "It is a tar archive"),
    "cut.json": (b'[\n{"text": "a"},\n{"text": "b', "record 2 on line 3: It is not valid JSON .Unterminated"),
    "open.json": (b'[{"text": "a"}', "line 1: It is not valid JSON .no ',' or ']' follows record 1"),
    "typo": (b'[{"text": "a"}, {"text": b}]', "record 2 on line 1: It is not valid JSON"),
    "prose": (lines(RECORDS) + b"Done.\n", "line 4: It is not valid JSON"),
    "deep.json": (b"[" * 100_000, "record 1 on line 1: It nests too deeply"),
    "wrapped.json": (b'{"data": ["a", {}]}', "record 2 of the object on line 1: It has no text"),
    "cut.csv": (b'id,text\n1,"a\nb"\n2,"c', "line 4: A quote opens and never closes"),
    "quotes.csv": (b'id,text\n1,"a" b\n', "line 2: A cell goes on after its closing quote"),
    "commas.csv": (b"id,text\n1,a\n2,b, c\n", "line 3: It has 3 cells, but the header has 2"),
    "headless.csv": (b"Good,1\nBad,0\n", "Its header, 'Good,1', names no column of text"),
    "empty.csv": (b"", "It is empty"),
    "empty.json": (b"[]", "It is empty"),
    "wide.tsv": ("text\nWords".encode("utf-16"), "It is not UTF-8"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_bad_container_gets_one_error_that_names_the_place(name, reader):
    content, message = DAMAGED[name]
    with pytest.raises(nc.NarrowcastError, match=f"{name}: {message}"):
        reader.tokens(name, content).windows(99, 99, 1, ("", ""))


def test_a_folder_and_a_missing_library_name_the_way_out(reader, monkeypatch):
    with pytest.raises(nc.NarrowcastError, match="Give one of its data files"):
        reader.ids("model")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(nc.NarrowcastError, match=r"Reading Parquet needs pyarrow.*narrowcast\[torch\]"):
        reader.ids("table.parquet", CONTAINERS["table.parquet"])
