"""Updates that wait for their reader."""

import io
import tempfile

import pytest

from reach_mq.client.spool import BLOCK_BYTES, Spool, SpoolFiles
from reach_mq.protocol.messages import Update

SIZE = BLOCK_BYTES // 3  # so three updates fill a block


@pytest.fixture
def opened(monkeypatch):
    """The temporary files. Each takes two blocks."""
    files, make = [], tempfile.TemporaryFile

    def remember(**options):
        files.append(make(**options))
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", remember)
    monkeypatch.setattr("reach_mq.client.spool.FILE_BYTES", 2 * BLOCK_BYTES)
    return files


def fill(spool, numbers):
    for n in numbers:
        spool.add(Update(seq=1, attempt=1, kind="chunk", data=f"{n:<{SIZE}}\n"))


def read_all(spool, after=0):
    numbers = []
    while updates := spool.read(after):
        assert len(updates) <= 3
        numbers += [int(update.data) for update in updates]
        after = updates[-1].seq
    return numbers


def test_tasks_share_files_and_each_reads_its_own_from_anywhere(opened):
    files = SpoolFiles()
    one, other = Spool(files), Spool(files)
    for n in range(11):
        fill(one, [n])
        fill(other, [100 + n])
    for after in (*range(13), 2**70):
        assert read_all(one, after) == list(range(11))[after:]
    assert (read_all(other), len(opened)) == (list(range(100, 111)), 3)


def test_files_are_closed_when_their_updates_are_forgotten_or_their_task_is(opened):
    spool = Spool(SpoolFiles())
    fill(spool, range(18))
    spool.forget(11)
    assert ([file.closed for file in opened], read_all(spool, 11)) == ([True, False, False], [*range(11, 18)])
    del spool
    assert all(file.closed for file in opened)


class SmallDisk(io.BytesIO):
    def write(self, data):
        return super().write(data[: 2 * BLOCK_BYTES - self.tell()])


@pytest.mark.parametrize("fault", ["full", "missing"])
def test_a_disk_that_fails_loses_no_update(monkeypatch, tmp_path, fault):
    if fault == "full":
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: SmallDisk())
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    spool = Spool(SpoolFiles())
    fill(spool, range(20))
    assert read_all(spool) == list(range(20))
