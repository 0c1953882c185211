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
    gone = (
        "a vector or an event is pruned or missing"
        if verdict.reads_vectors
        else "no vector was read"
    )
    if unproved := verdict.unchecked_proofs:
        verdict.unchecked.append(f"The proofs of {unproved}, and whom they name: {gone}.")
    if failed := verdict.unchecked_failures:
        verdict.unchecked.append(f"That the seal of {failed} failed: {gone}.")
    if disputed := verdict.disputed_proofs:
        verdict.unchecked.append(f"That holders disagreed in {disputed}: the coordinator says so.")
    verdict.unchecked += [
        "Clients' updates, scores and sample counts, and the committer's scores: the log"
        " holds no data.",
        "Mask sums against their secret seeds: each rests on one of its signers being honest.",
        "That a client was silent or late, declined, or sent bad seeds or a damaged upload:"
        " those reasons are the coordinator's word.",
        "Times, and so whether a certificate had expired: each is its sender's word.",
    ]
    if verdict.chain is None:
        return
    state = verdict.chain.state
    if verdict.rechecked_proofs:
        verdict.unchecked += [
            "Vouchers and links against their secret seeds: each proof, and each naming of a cheat,"
            " rests on one honest signer in every holder set.",
            "That the findings name all the evidence that was sent: leaving some out can get a"
            " sound client dropped.",
        ]
    if state.rules.announces_lengths and state.rules.proofs != "always":
        verdict.unchecked.append(
            "That each update of a round without proofs was as short as its client announced:"
            " only their sum is tested."
        )
    if state.rules.cohort_size:
        verdict.unchecked.append("The hold-out scores by which cohorts were let in.")
