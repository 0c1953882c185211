"""Coverage-guided fuzzing of all that reads a stranger's bytes. It needs `pip install atheris`.

    python tests/fuzz/readers.py TARGET FOLDER [-max_total_time=600 and libFuzzer's other options]

FOLDER gets a small real run, the corpus seeded from it, and any input that crashes.
"""

import contextlib
import random
import sys
from pathlib import Path

import atheris
import msgpack

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

with atheris.instrument_imports(include=["dppfl", "tarfile"]):
    from audit_support import Run
    from blake3 import blake3

    from dppfl.agents.node.intake import Intake
    from dppfl.audit.archive import unpacked, write_archive
    from dppfl.audit.log_files import LEDGER_FIRST, read_log
    from dppfl.audit.replay.event_index import EventIndex
    from dppfl.audit.replay.rounds import replay
    from dppfl.audit.verdict import Verdict
    from dppfl.bus.disk import MAGIC, frame
    from dppfl.protocol.contract.chain import NO_HEAD, Chain, link
    from dppfl.protocol.contract.statements import Verifier
    from dppfl.report import verdict_text
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.wire.envelope import parse
    from dppfl.schemas.wire.events import Entry
    from dppfl.schemas.wire.reasons import RefusedError
    from dppfl.schemas.wire.topics import Topic

JOINT = b"|-|"
ODD_VALUES = (
    *(None, True, -1, 0, 1, 2, 2**31, 2**53, 2**64 - 1, 0.5, 1e308, float("nan")),
    *("", "\x1b", "client-0", "committer", "operator", b"", bytes(32), [], [[]], {}),
)


def body_of(raw):
    return msgpack.unpackb(raw)[1]


def signed(run, body):
    """With the key of the sender that the body names, so that the checks behind it are reached."""
    unsigned = parse(msgpack.packb((1, body, b"")))
    signer = run.signers.get(unsigned.sender, run.signers["committer"])
    signature = signer.key.sign(b"dppfl event 1\0" + blake3(body).digest())
    return parse(msgpack.packb((1, body, signature)))


def mutate_tree(data, most_bytes, seed):
    """Half the time change one value of the msgpack tree, since raw changes seldom decode."""
    dice = random.Random(seed)
    with contextlib.suppress(ValueError, TypeError, IndexError, msgpack.UnpackException):
        if seed % 2:
            holder, key = [msgpack.unpackb(data)], 0
            root = holder
            while isinstance(child := holder[key], list | dict) and child and dice.random() < 0.9:
                holder, key = (
                    child,
                    dice.choice(list(child) if isinstance(child, dict) else range(len(child))),
                )
            if isinstance(child, list) and dice.random() < 0.5:
                holder[key] = dice.choices(child, k=dice.randrange(len(child) + 2))
            else:
                holder[key] = dice.choice(ODD_VALUES)
            return msgpack.packb(root[0])[:most_bytes]
    return atheris.Mutate(data, most_bytes)


def event_target(run, folder):
    """The decoder, then the agents' intake and the contract, on a signed body of any shape."""
    chains = [Chain.begin(run.decisions()[0].raw)]
    for decision in run.decisions()[1:]:
        chains.append(chains[-1].extended(decision.raw, Verifier()))
    due = {type(d.payload): chain for d, chain in zip(run.decisions()[1:], chains, strict=False)}

    def test(data):
        with contextlib.suppress(RefusedError):
            parse(data)
        with contextlib.suppress(RefusedError):
            event = signed(run, data)
            chain = due.get(type(event.payload), chains[-2])
            Intake(chain, Verifier()).screen(event.payload.topic, event.raw)
            with contextlib.suppress(RefusedError):
                Chain.begin(event.raw)
            chain.extended(event.raw, Verifier())

    events = [raw for _, raw in run.records()] + [each.raw for each in run.decisions()]
    return test, [*events[-3:], *map(body_of, events)]


def log_target(run, folder):
    """The log reader, and the index that decodes what it yields."""
    scratch = Run(folder / "scratch", run.signers)
    scratch.folder.log.mkdir(parents=True, exist_ok=True)
    index = EventIndex(in_memory=True)

    def test(data):
        # No fuzzer guesses checksums, so an input that is no log file gets sound ones.
        is_file = data[:5] == MAGIC[:5]
        content = data if is_file else MAGIC + b"".join(map(frame, data.split(JOINT)))
        scratch.path(Topic.UPLOAD).write_bytes(content)
        verdict = Verdict()
        records = list(read_log(scratch.folder, verdict, [Topic.UPLOAD]))
        read = MAGIC + b"".join(frame(raw) for _, raw in records)
        assert (read == content) == (verdict.outcome == "pass"), "damage went unnoticed"
        list(index._rows(records, verdict.events))

    files = [run.path(topic).read_bytes() for topic in LEDGER_FIRST]
    return test, files + [JOINT.join(run.read(topic)) for topic in LEDGER_FIRST]


def replay_target(run, folder):
    """The whole replay, with the records of one topic replaced."""
    records = run.records()

    def test(data):
        topic = LEDGER_FIRST[sum(data[:1]) % len(LEDGER_FIRST)]
        kept = [each for each in records if each[0] is not topic]
        audit(kept + [(topic, raw) for raw in data[1:].split(JOINT)], run)

    return test, [bytes([i]) + JOINT.join(run.read(t)) for i, t in enumerate(LEDGER_FIRST)]


def ledger_target(run, folder):
    """The whole replay, on a ledger whose parties have signed one decision of any shape."""
    decisions = run.decisions()
    others = [each for each in run.records() if each[0] is not Topic.LEDGER]
    heights = {type(decision.payload): height for height, decision in enumerate(decisions)}

    def test(data):
        try:
            changed = signed(run, data)
        except RefusedError:
            return
        height = heights.get(type(changed.payload), 3)
        head, records = NO_HEAD, [*others, (changed.payload.topic, changed.raw)]
        for at, decision in enumerate([*decisions[:height], changed, *decisions[height + 1 :]]):
            entry = run.signers["committer"].sign(Entry(at, head, decision.raw), round=1, sent_ms=1)
            records.append((Topic.LEDGER, entry.raw))
            head = link(head, at, decision.raw)
        audit(records, run)

    return test, [body_of(decision.raw) for decision in decisions]


def archive_target(run, folder):
    path = folder / "input.tar"
    if not (folder / "small").exists():
        small = run.copy(folder / "small")
        for big in (small.folder.ledger, *small.folder.log.glob("[!o]*.log")):
            big.unlink()
        write_archive(small.folder, folder / "seed.tar")

    def test(data):
        path.write_bytes(data)
        with contextlib.suppress(InputError), unpacked(path):
            pass

    return test, [(folder / "seed.tar").read_bytes()]


def audit(records, run):
    verdict = replay(records, run.vectors, on_round=lambda r: list(verdict_text.round_lines(r)))
    list(verdict_text.verdict_lines(verdict))


TARGETS = {
    "event": (event_target, mutate_tree),
    "log": (log_target, None),
    "replay": (replay_target, None),
    "ledger": (ledger_target, mutate_tree),
    "archive": (archive_target, None),
}


def main():
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTARGET is one of: {', '.join(TARGETS)}")
    (target, mutator), folder = TARGETS[sys.argv[1]], Path(sys.argv[2])
    corpus, root = folder / "corpus", folder / "run"
    corpus.mkdir(parents=True, exist_ok=True)
    if not root.exists():
        Run.make(root, clients=3, rounds=1, server={"optimizer": "momentum"})
    test, seeds = target(Run.at(root), folder)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [sys.argv[0], f"-artifact_prefix={folder}/", *sys.argv[3:], str(corpus)]
    atheris.Setup(options, test, **({"custom_mutator": mutator} if mutator else {}))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
