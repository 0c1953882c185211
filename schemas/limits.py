"""Sizes past which input is refused."""

CHUNK_BYTES = 512 * 1024
MAX_RECORD_BYTES = CHUNK_BYTES + 4096  # One chunk with its header: under every broker's default.
MAX_EVENT_BYTES = 64 * 1024 * 1024  # Only decisions grow past one record.

MAX_CLIENTS = 20_000
MAX_CROWD = 100
MAX_MEMBERS = 9
MAX_ROUNDS = 1_000_000
MAX_PARAMETERS = 2_000_000_000
MAX_TENSORS = 100_000
MAX_SAMPLES = 10**12
MAX_WILLINGNESS_ENTRIES = 1_000
MAX_METADATA_CHARACTERS = 4_000_000
MAX_SCORE_NAME_CHARACTERS = 64

# Names become file names and appear in topics' keys, so they are plain.
NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z"
PRINTABLE_PATTERN = r"\A[^\x00-\x1f\x7f-\x9f]+\Z"
