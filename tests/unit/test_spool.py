"""Updates that wait for their reader."""

import gc

from reach_mq.client.inbox import Mailbox
from reach_mq.client.spool import READ_BYTES, SpoolFile
from reach_mq.protocol.messages import Update

SIZE = 100_000


def fill(mailbox, numbers):
    for n in numbers:
        mailbox.put_updates([Update(seq=n, attempt=1, kind="chunk", data=f"{n:<{SIZE}}")])


def read_all(mailbox, after=0):
    numbers = []
    while updates := mailbox.updates(after):
        numbers += [int(update.data) for update in updates]
        after = updates[-1].seq
    return numbers


def pages(file):
    return file.db.execute("PRAGMA page_count").fetchone()[0]


def test_each_task_reads_its_own_from_anywhere_and_a_copy_counts_once():
    file = SpoolFile()
    one, other = Mailbox(file), Mailbox(file)
    fill(one, [*range(1, 31), 29, 30])
    fill(other, range(101, 111))
    assert len(one.updates(0)) == READ_BYTES // SIZE + 1
    assert read_all(one) == read_all(one) == list(range(1, 31))
    assert (read_all(one, 28), read_all(other, 8), read_all(one, 2**70)) == ([29, 30], [109, 110], [])


def test_the_file_shrinks_when_updates_are_forgotten_or_their_task_is():
    file = SpoolFile()
    read, dropped = Mailbox(file), Mailbox(file)
    fill(read, range(1, 31))
    fill(dropped, range(1, 31))
    full = pages(file)
    read.forget_updates(30)
    del dropped
    gc.collect()
    fill(read, [31])
    assert (read_all(read, 30), pages(file) < full / 20) == ([31], True)


def test_a_full_disk_loses_no_update():
    file = SpoolFile()
    file.db.execute("PRAGMA max_page_count = 100")
    mailbox = Mailbox(file)
    fill(mailbox, range(1, 7))
    file.db.execute("PRAGMA max_page_count = 10000")
    fill(mailbox, [7])
    assert read_all(mailbox) == list(range(1, 8))
