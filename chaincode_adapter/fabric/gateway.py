"""An asyncio client of one Fabric peer: its Gateway service, and its blocks.

It knows nothing of dppfl's contract, and tries each call once.
"""

import asyncio
import hashlib
import math
import re
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from cryptography.hazmat.primitives.hashes import SHA256
from fabric_protos.common import common_pb2
from fabric_protos.gateway import gateway_pb2, gateway_pb2_grpc
from fabric_protos.orderer import ab_pb2
from fabric_protos.peer import (
    chaincode_pb2,
    events_pb2_grpc,
    proposal_pb2,
    proposal_response_pb2,
    transaction_pb2,
)
from google.rpc import status_pb2

from dppfl.chaincode_adapter.fabric.identity import FabricIdentity, read_certificate, read_pem
from dppfl.chaincode_adapter.fabric.shim import MESSAGE_LIMITS, ChaincodeError
from dppfl.chaincode_adapter.interface import LedgerUnavailableError
from dppfl.schemas.settings.fabric import FabricSettings

_CHANNEL_OPTIONS = (
    *MESSAGE_LIMITS,
    # A peer hangs up on a client that pings more than once a minute.
    ("grpc.keepalive_time_ms", 75_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
)
_CHAINCODE_RESPONSE = re.compile(r"chaincode response (\d+), (.*)", re.DOTALL)


class FabricError(LedgerUnavailableError):
    """A call that failed, in Fabric's own words."""

    def __init__(
        self,
        message: str,
        responses: Mapping[str, ChaincodeError] | None = None,
        *,
        may_be_a_race: bool = False,
    ) -> None:
        super().__init__(message)
        self.may_be_a_race = may_be_a_race  # With another transaction, or a peer's next block.
        self.responses = responses or {}  # The chaincode's own errors, by organisation.


class Endorsed(NamedTuple):
    transaction_id: str
    result: bytes
    payload: bytes  # The transaction, which lacks only the caller's signature.


class Event(NamedTuple):
    name: str
    payload: bytes
    transaction_id: str


class Gateway:
    """Make it inside the event loop that uses it. It connects on the first call."""

    def __init__(self, settings: FabricSettings) -> None:
        self._settings = settings
        self._where = f"Fabric peer {settings.peer} (channel {settings.channel})"
        self._identity = FabricIdentity.load(settings.organisation, Path(settings.msp))
        key = certificate = None
        self._tls_fingerprint = b""
        if settings.tls_key and settings.tls_certificate:
            key = read_pem(Path(settings.tls_key), "tls_key")
            path = Path(settings.tls_certificate)
            certificate = read_pem(path, "tls_certificate")
            self._tls_fingerprint = read_certificate(path, "tls_certificate").fingerprint(SHA256())
        authority = read_pem(Path(settings.tls_ca), "tls_ca")
        options: list[tuple[str, int | str]] = list(_CHANNEL_OPTIONS)
        if settings.tls_server_name:
            options.append(("grpc.ssl_target_name_override", settings.tls_server_name))
        self._connection = grpc.aio.secure_channel(
            settings.peer, grpc.ssl_channel_credentials(authority, key, certificate), options
        )
        self._gateway = gateway_pb2_grpc.GatewayStub(self._connection)

    async def close(self) -> None:
        await self._connection.close()

    async def evaluate(
        self, *arguments: str, transient: Mapping[str, bytes] | None = None
    ) -> bytes:
        """Run a chaincode function on the trusted organisation's peer, and record nothing."""
        request = gateway_pb2.EvaluateRequest(
            channel_id=self._settings.channel,
            # Left to itself, the gateway turns to another organisation when its own fails.
            target_organizations=[self._settings.trusted_organisation],
        )
        self._propose(request, arguments, transient or {})
        response = await self._call("Evaluate", request)
        return bytes(response.result.payload)

    async def endorse(self, *arguments: str, transient: Mapping[str, bytes]) -> Endorsed:
        """Run a chaincode function on enough peers to meet the endorsement policy."""
        request = gateway_pb2.EndorseRequest(channel_id=self._settings.channel)
        await asyncio.to_thread(self._propose, request, arguments, transient)
        payload = (await self._call("Endorse", request)).prepared_transaction.payload
        action = chaincode_action(common_pb2.Payload.FromString(payload))
        return Endorsed(request.transaction_id, action.response.payload, payload)

    async def submit(self, endorsed: Endorsed) -> None:
        """Hand a transaction to the orderer, which also takes those that prove invalid."""
        request = gateway_pb2.SubmitRequest(
            transaction_id=endorsed.transaction_id,
            channel_id=self._settings.channel,
            prepared_transaction=self._envelope(endorsed.payload),
        )
        await self._call("Submit", request)

    async def commit(self, endorsed: Endorsed, wait_s: float = math.inf) -> None:
        """Submit a transaction, and fail unless the peer finds it valid."""
        await self.submit(endorsed)
        request = gateway_pb2.CommitStatusRequest(transaction_id=endorsed.transaction_id)
        signed = gateway_pb2.SignedCommitStatusRequest(**self._signed(request))
        response = await self._call("CommitStatus", signed, wait_s)
        status = transaction_pb2.TxValidationCode.Name(response.result)
        if status != "VALID":
            raise FabricError(f"{self._where} marked the transaction {status}", may_be_a_race=True)

    async def events(self, after_transaction_id: str) -> AsyncGenerator[Event, None]:
        """Follow the events of the chaincode's valid transactions, until the stream breaks."""
        request = gateway_pb2.ChaincodeEventsRequest(
            chaincode_id=self._settings.chaincode,
            after_transaction_id=after_transaction_id,
            # The peer starts at that transaction's block, and here only if it lacks that block.
            start_position={"specified": {"number": 0}},
        )
        signed = gateway_pb2.SignedChaincodeEventsRequest(**self._signed(request))
        stream = self._gateway.ChaincodeEvents(signed)
        with self._awaiting(stream, "ChaincodeEvents"):
            async for block in stream:
                for event in block.events:
                    yield Event(event.event_name, event.payload, event.tx_id)
        raise FabricError(f"{self._where} ended the stream of events")

    async def blocks(self) -> AsyncGenerator[Any, None]:
        """The channel's blocks, from the first to the peer's newest."""
        seek = ab_pb2.SeekInfo(
            start={"oldest": {}}, stop={"newest": {}}, behavior=ab_pb2.SeekInfo.FAIL_IF_NOT_READY
        )
        _, header = self._header(common_pb2.DELIVER_SEEK_INFO)
        payload = common_pb2.Payload(header=header, data=seek.SerializeToString())
        stream = events_pb2_grpc.DeliverStub(self._connection).Deliver(
            iter([self._envelope(payload.SerializeToString())])
        )
        with self._awaiting(stream, "Deliver"):
            async for response in stream:
                if response.HasField("block"):
                    yield response.block
                elif response.status == common_pb2.SUCCESS:
                    return
                else:
                    status = common_pb2.Status.Name(response.status)
                    raise FabricError(f"{self._where} refused to deliver blocks: {status}")
        raise FabricError(f"{self._where} ended the stream of blocks early")

    def _header(self, kind: int, extension: bytes = b"") -> tuple[str, Any]:
        nonce = secrets.token_bytes(24)
        transaction_id = hashlib.sha256(nonce + self._identity.creator).hexdigest()
        channel = common_pb2.ChannelHeader(
            type=kind,
            channel_id=self._settings.channel,
            tx_id=transaction_id,
            extension=extension,
            tls_cert_hash=self._tls_fingerprint,
        )
        channel.timestamp.GetCurrentTime()
        signer = common_pb2.SignatureHeader(creator=self._identity.creator, nonce=nonce)
        return transaction_id, common_pb2.Header(
            channel_header=channel.SerializeToString(), signature_header=signer.SerializeToString()
        )

    def _propose(
        self, request: Any, arguments: Sequence[str], transient: Mapping[str, bytes]
    ) -> None:
        """Fill in a request's signed proposal, in place since it may be large."""
        chaincode = chaincode_pb2.ChaincodeID(name=self._settings.chaincode)
        extension = proposal_pb2.ChaincodeHeaderExtension(chaincode_id=chaincode)
        request.transaction_id, header = self._header(
            common_pb2.ENDORSER_TRANSACTION, extension.SerializeToString()
        )
        invocation = chaincode_pb2.ChaincodeInvocationSpec(
            chaincode_spec={
                "chaincode_id": chaincode,
                "input": {"args": [argument.encode() for argument in arguments]},
            }
        )
        proposal = proposal_pb2.Proposal(
            header=header.SerializeToString(),
            payload=proposal_pb2.ChaincodeProposalPayload(
                input=invocation.SerializeToString(), TransientMap=transient
            ).SerializeToString(),
        ).SerializeToString()
        request.proposed_transaction.proposal_bytes = proposal
        request.proposed_transaction.signature = self._identity.sign(proposal)

    def _signed(self, request: Any) -> dict[str, bytes]:
        """The fields of a signed request about this channel, in the caller's name."""
        request.channel_id, request.identity = self._settings.channel, self._identity.creator
        serialised = request.SerializeToString()
        return {"request": serialised, "signature": self._identity.sign(serialised)}

    def _envelope(self, payload: bytes) -> Any:
        return common_pb2.Envelope(payload=payload, signature=self._identity.sign(payload))

    async def _call(self, method: str, request: Any, timeout_s: float = math.inf) -> Any:
        timeout_s = min(timeout_s, self._settings.timeout_s)
        call = getattr(self._gateway, method)(request, timeout=timeout_s)
        with self._awaiting(call, method):
            return await call

    @contextmanager
    def _awaiting(self, call: grpc.aio.Call, method: str) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._explain(method, error) from None
        finally:
            call.cancel()

    def _explain(self, method: str, error: grpc.aio.AioRpcError) -> FabricError:
        """The gateway's own message only points to a trailer, which has each node's reason."""
        message = f"{self._where}, {method}: {error.code().name}: {error.details()}"
        trailer = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
        responses = {}
        for packed in status_pb2.Status.FromString(trailer or b"").details:
            node = gateway_pb2.ErrorDetail.FromString(packed.value)
            message += f"; {node.msp_id} at {node.address}: {node.message}"
            if response := _CHAINCODE_RESPONSE.fullmatch(node.message):
                responses[node.msp_id] = ChaincodeError(int(response[1]), response[2])
        # Its own peer endorsed, and another answered otherwise.
        differed = bool(responses) or "do not match" in message
        disputed = differed and "failed to collect enough" in message
        return FabricError(message, responses, may_be_a_race=disputed)


def chaincode_action(payload: Any) -> Any:
    """What the chaincode did in an endorser transaction: its result, writes and event."""
    action = transaction_pb2.Transaction.FromString(payload.data).actions[0]
    endorsed = transaction_pb2.ChaincodeActionPayload.FromString(action.payload).action
    response = proposal_response_pb2.ProposalResponsePayload.FromString(
        endorsed.proposal_response_payload
    )
    return proposal_pb2.ChaincodeAction.FromString(response.extension)
