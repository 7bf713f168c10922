"""The stated limits on input. `docs/limits.md` lists them for users."""

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 256 * 2**20
MAX_TEXT_TABLE_BYTES = 2 * 2**30
MAX_ROWS = 5_000_000
MAX_CLASSES = 10_000
MAX_DIRECTORY_DEPTH = 32
MAX_ARCHIVE_MEMBERS = 4 * MAX_ROWS
MAX_MEMBER_BYTES = 2 * 2**30  # for a table inside an archive, which is decompressed into memory
MAX_EXPANSION, MAX_EXEMPT_BYTES = 200, 16 * 2**20  # The ratio applies to larger members.
MAX_AUDIT_CELLS = 500_000_000  # images × classes; about 50 bytes of memory each
