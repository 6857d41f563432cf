"""llama.cpp reads a translation's unchanged tensors from Ollama's own file."""

import asyncio
import errno
import shutil
import sys
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
from filelock import FileLock

from puna.catalog.translations import Translator
from puna.convert.translate_main import write_translation
from puna.errors import PunaError
from puna.gguf.header import read_header
from puna.gguf.ollama_layouts import find_ollama_layout
from puna.gguf.splits import parts_of
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.llama.quantize import quantize
from puna.messages.sizes import Layout
from tests.engine.conftest import Bench
from tests.support.ollama_ggufs import FOLDER, write_family
from tests.support.scripted_gguf import finish_gguf


@pytest.fixture(autouse=True)
def backend():
    start_backend()


def translations_of(source):
    """Returns the translation that is used in place, and a whole copy."""
    header = read_header(source)
    paths = source.with_name("t-00001-of-00002.gguf"), source.with_name("whole.gguf")
    for path in paths:
        write_translation(header, find_ollama_layout(header).translation.plan(header), path)
    return paths


def rewritten(source, path, alignment=32, extra=None):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", "general.alignment")):
            writer.add_key_value(key, field.contents(), *field.types)
    for index, tensor in enumerate(reader.tensors):
        if index == 3 and extra is not None:
            writer.add_tensor("v.extra", extra)
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return finish_gguf(writer)


def scores(model, folder):
    with closing(model), closing(Bench(model, folder, cells=256, slots=1)) as bench:
        return bench.run([5, 6, 7, 8], 3, temperature=0).scores


def contents(path):
    header, data = read_header(path), path.read_bytes()
    start = header.data_start
    tensors = {
        t.name: (t.shape, t.kind, data[start + t.offset :][: t.size]) for t in header.tensors
    }
    return {key: data[span.start : span.stop] for key, span in header.spans.items()}, tensors


@pytest.mark.parametrize("name", ["gemma3-4b", "gpt-oss-early", "glm-ocr", "qwen3.5-moe"])
def test_what_llama_cpp_writes_from_a_translation_is_what_it_writes_from_a_copy(tmp_path, name):
    results = []
    for path in translations_of(write_family(name, tmp_path / "m.gguf")):
        quantize(path, tmp_path / "joined.gguf", None, lambda *_: None)
        results.append(contents(tmp_path / "joined.gguf"))
    assert results[0] == results[1]


def test_only_the_tensors_whose_bytes_change_are_stored(tmp_path):
    first, _ = translations_of(write_family("glm-ocr", tmp_path / "m.gguf"))
    assert {tensor.name.split(".")[2] for tensor in read_header(first).tensors} == {"ffn_up"}
    assert parts_of(first)[1].readlink() == tmp_path / "m.gguf"


@pytest.mark.parametrize("use_mmap", [True, False])
@pytest.mark.parametrize("name", ["gemma3-4b", "glm-ocr"])
def test_a_translation_gives_the_numbers_of_a_whole_copy(tmp_path, name, use_mmap):
    first, whole = translations_of(write_family(name, tmp_path / "m.gguf"))
    expected = scores(LlamaModel(whole, use_mmap=use_mmap), tmp_path)
    assert scores(LlamaModel(first, use_mmap=use_mmap), tmp_path) == expected
    assert len(expected) == 3


def test_a_dry_load_counts_neither_the_tower_nor_a_rewritten_tensor_twice(tmp_path):
    first, whole = translations_of(write_family("glm-ocr", tmp_path / "m.gguf"))
    with closing(LlamaModel(first, is_dry=True)) as model:
        assert model.size == sum(tensor.size for tensor in read_header(whole).tensors)


def test_tensors_that_are_not_aligned_for_ggml_are_stored_and_run(tmp_path):
    source = rewritten(FOLDER / "gemma3-4b.gguf", tmp_path / "m.gguf", 8, np.zeros(2, np.float32))
    first, whole = translations_of(source)
    assert read_header(first).tensors
    assert scores(LlamaModel(first), tmp_path) == scores(LlamaModel(whole), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_tower_in_the_source_is_not_read_with_the_text_model(tmp_path):
    tower = np.zeros(2**23, np.float32)
    source = rewritten(FOLDER / "gemma3-4b.gguf", tmp_path / "m.gguf", extra=tower)
    with closing(LlamaModel(translations_of(source)[0])):
        mappings = Path("/proc/self/smaps").read_text().split(str(source))[1:]
    resident = sum(int(each.partition("\nRss:")[2].split()[0]) * 1024 for each in mappings)
    assert 0 < resident < tower.nbytes / 2


def test_a_source_that_was_replaced_is_not_read_at_the_old_offsets(tmp_path):
    source = write_family("gemma3-4b", tmp_path / "m.gguf")
    first, _ = translations_of(source)
    rewritten(source, tmp_path / "new.gguf", extra=np.zeros(8, np.float32)).replace(source)
    with pytest.raises(PunaError, match="replaced after it was translated"):
        LlamaModel(first)


def test_weights_move_until_their_source_is_deleted_and_then_still_answer(tmp_path):
    source = write_family("glm-ocr", tmp_path / "m.gguf")
    first, whole = translations_of(source)
    model = LlamaModel(first, is_movable=True, parts=parts_of(first))
    assert model.can_move
    model.move(paged := Layout(is_paged=True))
    source.unlink()
    assert not model.can_move
    assert scores(model, tmp_path) == scores(LlamaModel(whole, layout=paged), tmp_path)


def test_old_copies_are_removed_but_not_their_sources_or_one_that_is_being_written(tmp_path):
    source = shutil.copy(FOLDER / "gpt-oss.gguf", tmp_path / "m.gguf")
    done, busy = tmp_path / "v1" / ("a" * 32), tmp_path / "v1" / ("b" * 32)
    for folder in (done, busy):
        folder.mkdir(parents=True)
        (folder / "source").symlink_to(source)
        shutil.copy(source, folder / "copy.gguf")
    with FileLock(busy / "lock"):
        Translator(tmp_path).remove_old_copies()
    assert (done.exists(), (busy / "copy.gguf").exists()) == (False, True)
    Translator(tmp_path).remove_old_copies()
    assert list(tmp_path.iterdir()) == [source]


def test_a_source_that_cannot_be_reached_keeps_its_translation_and_stops_no_other(
    tmp_path, monkeypatch
):
    translator, blobs = Translator(tmp_path), [tmp_path / "one", tmp_path / "two"]
    away = translator.place_for(tmp_path / "on a share", "").with_name("source")
    away.parent.mkdir(parents=True)
    away.symlink_to(tmp_path / "on a share")
    stat = Path.stat

    def stat_but_for_the_share(path, *, follow_symlinks=True):
        if path == away and follow_symlinks:
            raise OSError(errno.ESTALE, "Stale file handle")
        return stat(path, follow_symlinks=follow_symlinks)

    monkeypatch.setattr(Path, "stat", stat_but_for_the_share)
    first = translator.place_for_parts(blobs)
    asyncio.run(translator.link_parts(blobs, first))
    assert [part.readlink() for part in parts_of(first)] == blobs
    assert away.is_symlink()
