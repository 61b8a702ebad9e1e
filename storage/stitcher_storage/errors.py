"""What can go wrong with a store."""


class DamagedStore(OSError):
    """A file of the store is missing, fails its checksum, is out of date or is another store's."""


class Evicted(LookupError):
    """The rows existed when they were listed, but have since been evicted or rolled back."""


class StoreLocked(OSError):
    """Another buffer writes to the store or has taken it over, or its folder is gone or moved."""
