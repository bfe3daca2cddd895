"""The shim records every way to change a folder, and the disk loses all that it may and no more."""

import random
import textwrap

import pytest

from tests.power.disk import SECTOR, Disk, Incomplete, check_complete
from tests.power.recording import read_log, run_python

pytestmark = pytest.mark.slow

PREAMBLE = f"""
import ctypes, mmap, os, pathlib, subprocess, sys
from tests.power.recording import record_in
record_in(pathlib.Path(sys.argv[1]))
A, B = b"a" * {SECTOR}, b"b" * {SECTOR}
here = os.open(".", os.O_RDONLY)
file = os.open("file", os.O_RDWR | os.O_CREAT)
os.write(file, A + A)
os.fsync(file)
os.fsync(here)
"""
A, B = b"a" * SECTOR, b"b" * SECTOR


@pytest.fixture
def record(shim, tmp_path):
    def record(program):
        run_python(shim, "-c", PREAMBLE + textwrap.dedent(program), tmp_path / "root")
        check_complete(tmp_path / "root", records := read_log(tmp_path / "root"))
        return records

    return record


@pytest.fixture
def images(record):
    def images(program):
        disk, chance = Disk(), random.Random(1)
        for each in record(program):
            disk.apply(each)
        return [disk.after_cut(chance) for _ in range(500)]

    return images


def contents(images, name="file"):
    return {bytes(image[name]) for image in images}


def test_every_kind_of_change_is_replayed(record):
    records = record("""
        def new(name, flags=0):
            return os.open(name, os.O_WRONLY | os.O_CREAT | flags)

        os.writev(new("writev"), [A, b"!"])
        os.pwritev(new("pwritev"), [B, b"?"], 7)
        os.pwrite(new("pwrite", os.O_SYNC), B, 3000)
        os.pwrite(new("writev", os.O_APPEND), b"at the end", 0)
        os.sendfile(new("sendfile"), file, 5, 600)
        os.copy_file_range(file, new("copy_file_range"), 600, 1, 9)
        os.posix_fallocate(new("fallocate"), 0, 5000)
        os.write(cut := new("ftruncate"), B)
        os.ftruncate(cut, 10)
        os.ftruncate(cut, 20)
        os.write(new("emptied"), A)
        new("emptied", os.O_TRUNC)
        with mmap.mmap(file, 0) as mapping:
            mapping[500:520] = B[:20]
        os.makedirs("a/b/c")
        os.rmdir("a/b/c/")
        os.link("pwrite", "a/link")
        os.unlink("pwrite")
        os.rename("sendfile", "a/b/moved")
        os.rename("a/b", "b")
        subprocess.run("echo from a child > child", shell=True, check=True)
    """)
    assert {"mapped", "dsync", "link", "size"} <= {each.word for each in records}


@pytest.mark.parametrize("afterwards", ["", "os.fsync(file); os.pwrite(file, A, 0)"])
def test_a_change_that_the_shim_misses_is_noticed_even_if_overwritten(record, afterwards):
    with pytest.raises(Incomplete):
        record(f"ctypes.CDLL('libc.so.6').pwrite(file, B, 1, 0); {afterwards}")


def test_a_write_is_torn_at_sectors_in_any_order(images):
    assert contents(images("os.pwrite(file, B + B, 0)")) == {A + A, A + B, B + A, B + B}


def test_a_sector_may_hold_anything_that_it_has_held_since_its_sync(images):
    found = contents(images("os.pwrite(file, B, 0); os.pwrite(file, b'!', 0)"))
    assert found == {A + A, B + A, b"!" + B[1:] + A}


def test_a_synced_descriptor_syncs_only_its_own_writes(images):
    program = "os.pwrite(file, B, 0); os.pwrite(os.open('file', os.O_RDWR | os.O_DSYNC), B, len(A))"
    assert contents(images(program)) == {A + B, B + B}


def test_a_file_may_grow_in_part_or_without_its_data(images):
    found = contents(images("os.write(file, B + B)"))
    expected = {A + A, A + A + B, A + A + B + B, A + A + bytes(SECTOR) + B}
    assert found > expected
    assert all(each.startswith(A + A) for each in found)
    assert any(len(set(each)) > 100 for each in found)


def test_a_name_and_its_file_are_synced_apart(images):
    found = images("""
        os.write(os.open("only its name", os.O_RDWR | os.O_CREAT), B)
        os.fsync(here)
        os.write(other := os.open("only its bytes", os.O_RDWR | os.O_CREAT), B)
        os.fdatasync(other)
    """)
    assert contents(found, "only its name") > {b"", B}
    assert {bytes(image.get("only its bytes", b"absent")) for image in found} == {b"absent", B}


def test_renames_are_atomic_but_keep_no_order(images):
    found = images("os.mkdir('x'); os.fsync(here); os.rename('x', 'y'); os.rename('file', 'moved')")
    names = {" ".join(sorted(image)) for image in found}
    assert names == {"file x", "file y", "moved x", "moved y"}
