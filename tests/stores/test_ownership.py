"""Asking whether an LMDB store is owned, from other processes."""

from __future__ import annotations

from tests.stores.helpers import output_of


def test_asking_leaves_no_file_behind(open_lmdb, folder):
    store = open_lmdb()
    before = set(folder.iterdir())
    assert not store.is_owned(0)
    assert set(folder.iterdir()) == before


def test_another_process_owns_a_shard_until_it_releases_it(open_lmdb, spawn):
    store = open_lmdb()
    owner = spawn("""
        store = LmdbStore(path)
        store.acquire(0); print(); input()
        store.release(0); print(); input()
        """)
    owner.stdout.readline()
    assert store.is_owned(0)
    print(file=owner.stdin, flush=True)
    owner.stdout.readline()
    assert not store.is_owned(0)


def test_a_killed_owner_owns_nothing_even_if_its_child_lives(open_lmdb, spawn):
    owner = spawn("""
        store = LmdbStore(path)
        store.acquire(0)
        os.fork() or (print(), sys.stdin.read(), os._exit(0))
        signal.pause()
        """)
    owner.stdout.readline()
    store = open_lmdb()
    assert store.is_owned(0)
    owner.kill()
    owner.wait()
    assert not store.is_owned(0)
    owner.communicate()  # The child ends with its input.


def test_a_forked_child_sees_its_parent_as_owner_and_its_exit_changes_nothing(spawn):
    script = """
        store = LmdbStore(path)
        store.acquire(0)
        if os.fork() == 0:
            try:
                store.is_owned(0)
            except StoreError as error:
                store.close()
                print("forked" in str(error), LmdbStore(path).is_owned(0))
            sys.exit()
        os.wait()
        print(store.is_owned(0))
        """
    assert output_of(spawn(script)) == ["True True", "True"]


def test_asking_from_other_processes_never_makes_acquire_fail(open_lmdb, spawn):
    store = open_lmdb()
    script = """
        store = LmdbStore(path)
        print()
        while True:
            store.is_owned(0)
        """
    askers = [spawn(script) for _ in range(2)]
    for asker in askers:
        asker.stdout.readline()
    for epoch in range(1, 200):
        assert store.acquire(0) == epoch
        store.release(0)
    assert [asker.poll() for asker in askers] == [None, None]
