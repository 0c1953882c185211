"""The version of every format that dppfl stores, sends or prints for programs.

What a release has stored must open in every later one, so a number rises only with a reader for the
old form. Domain strings inside hashes and signatures are part of their format.
"""

# Sent.
EVENT = 1
CHUNK = 1
MQTT_TOPICS = 1

# Stored.
AGENT_FOLDER = 1
ARCHIVE = 1
BOOKMARK = 1
CHAINCODE_RECORDS = 1
IDENTITIES = 1
LEDGER_FILE = 1
LEDGER_STATE = 1
LOG = 1
LOG_COPY = 1
MEMBER_MEMORY = 1
PRIVACY_ACCOUNT = 1
PRUNE_MARK = 1
RUN_FOLDER = 1
TABLE_MODEL = 1
TASK_RECORD = 1

# Printed.
REPORT_TABLE = 1
SOAK_REPORT = 1
STATUS = 2
VERDICT = 1
