"""A store of bare arrays on disk."""

from stitcher_storage import Store


def writing(folder, commit):
    store = Store.opened(folder, commit)
    store.start_writing()
    return store
