"""What an audit took on trust, and what it did not check."""

from dppfl.audit.trust import Trust
from dppfl.audit.verdict import Verdict


def add_caveats(verdict: Verdict, trust: Trust) -> None:
    verdict.trusted += trust.assumptions()
    if verdict.stopped:
        closed = len(verdict.closed_rounds)
        rest = f"Whatever follows round {closed}" if closed else "Every round"
        verdict.unchecked.append(f"{rest}, and the final model's file: the audit stopped.")
    if not verdict.reads_vectors:
        verdict.unchecked.append("Uploads, mask sums and models: no vector was read.")
    if pruned := verdict.digests_only:
        verdict.trusted.append(f"The models of {pruned} were audited before they were pruned.")
        verdict.unchecked.append(f"The sums and models of {pruned}: their vectors were pruned.")
    if lacking := verdict.lacking_vectors:
        verdict.unchecked.append(f"The sums and models of {lacking}: a vector is missing.")
    if unproved := verdict.unchecked_proofs:
        verdict.unchecked.append(
            f"The proofs of {unproved}: their uploads or evidence are not here."
        )
    verdict.unchecked += [
        "Clients' updates, scores and sample counts, and the committer's scores: the log"
        " holds no data.",
        "Mask sums against their secret seeds: each rests on one of its signers being honest.",
        "Why a client was left out: the reasons are the coordinator's word.",
        "Times, and so whether a certificate had expired: each is its sender's word.",
    ]
    if verdict.chain and verdict.chain.state.rules.cohort_size:
        verdict.unchecked.append("The hold-out scores by which cohorts were let in.")
