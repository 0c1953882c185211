"""Serves a Python function as Fabric chaincode-as-a-service.

The peer dials in and keeps one stream open, on which all transactions interleave. One thread
reads it, one writes it, and each transaction runs on a worker that waits for the peer's replies.
It knows nothing of dppfl's contract.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import grpc
import structlog
from fabric_protos.common import common_pb2
from fabric_protos.msp import identities_pb2
from fabric_protos.peer import (
    chaincode_pb2,
    chaincode_shim_pb2,
    chaincode_shim_pb2_grpc,
    proposal_pb2,
    proposal_response_pb2,
)

from dppfl.schemas.errors import InputError

log = structlog.get_logger()

_Message = chaincode_shim_pb2.ChaincodeMessage
_MAX_MESSAGE_BYTES = 100 * 1024 * 1024  # Fabric's own limit; gRPC's default is 4 MiB.
MESSAGE_LIMITS = (
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
)
_MAX_PEERS = 16
_WORKERS_PER_PEER = 8
_REPLY_TIMEOUT_S = 60  # By default the peer gives up on a transaction after half of this.


class ChaincodeError(Exception):
    """A chaincode's answer that is no success. The statuses are HTTP's, from 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Transaction:
    """One call of the chaincode. Reads see the ledger as it was before the call."""

    def __init__(self, message: Any, send: Callable[[Any], None]) -> None:
        self.id: str = message.txid
        self.arguments: list[bytes] = list(
            chaincode_pb2.ChaincodeInput.FromString(message.payload).args
        )
        proposal = proposal_pb2.Proposal.FromString(message.proposal.proposal_bytes)
        header = common_pb2.Header.FromString(proposal.header)
        creator = common_pb2.SignatureHeader.FromString(header.signature_header).creator
        # The peer has checked the caller's certificate and signature against this organisation.
        self.organisation: str = identities_pb2.SerializedIdentity.FromString(creator).mspid
        self.transient: Mapping[str, bytes] = proposal_pb2.ChaincodeProposalPayload.FromString(
            proposal.payload
        ).TransientMap
        self.event: tuple[str, bytes] | None = None  # A name and a payload.
        self.replies: SimpleQueue[Any] = SimpleQueue()
        self._channel = message.channel_id
        self._send = send

    def get(self, key: str) -> bytes | None:
        return self._ask(_Message.GET_STATE, chaincode_shim_pb2.GetState(key=key)) or None

    def put(self, key: str, value: bytes) -> None:
        self._ask(_Message.PUT_STATE, chaincode_shim_pb2.PutState(key=key, value=value))

    def complete(self, status: int, message: str = "", result: bytes = b"") -> None:
        response = proposal_response_pb2.Response(status=status, message=message, payload=result)
        completed = self._message(_Message.COMPLETED, response)
        if self.event is not None:
            completed.chaincode_event.event_name, completed.chaincode_event.payload = self.event
        self._send(completed)

    def _message(self, kind: int, body: Any) -> Any:
        return _Message(
            type=kind, payload=body.SerializeToString(), txid=self.id, channel_id=self._channel
        )

    def _ask(self, kind: int, request: Any) -> bytes:
        self._send(self._message(kind, request))
        try:
            reply = self.replies.get(timeout=_REPLY_TIMEOUT_S)
        except Empty:
            raise ChaincodeError(504, "the peer did not answer the chaincode") from None
        if reply.type == _Message.ERROR:
            raise ChaincodeError(502, reply.payload.decode(errors="replace"))
        return bytes(reply.payload)


Handler = Callable[[Transaction], bytes]


class _PeerStream:
    def __init__(self, chaincode: Handler) -> None:
        self._chaincode = chaincode
        self._running: dict[tuple[str, str], Transaction] = {}
        self.outgoing: SimpleQueue[Any] = SimpleQueue()  # Ends with None.

    def read(self, incoming: Iterator[Any]) -> None:
        workers = ThreadPoolExecutor(_WORKERS_PER_PEER)
        try:
            with suppress(grpc.RpcError):
                for message in incoming:
                    self._dispatch(message, workers)
        finally:
            log.info("peer disconnected")
            self.outgoing.put(None)
            workers.shutdown(wait=False, cancel_futures=True)
            for transaction in list(self._running.values()):
                transaction.replies.put(_Message(type=_Message.ERROR, payload=b"the peer left"))

    def _dispatch(self, message: Any, workers: ThreadPoolExecutor) -> None:
        key = (message.channel_id, message.txid)
        if message.type in (_Message.TRANSACTION, _Message.INIT):
            transaction = self._running[key] = Transaction(message, self.outgoing.put)
            workers.submit(self._run, key, transaction)
        elif message.type in (_Message.RESPONSE, _Message.ERROR):
            if waiting := self._running.get(key):
                waiting.replies.put(message)
        elif message.type == _Message.KEEPALIVE:
            self.outgoing.put(message)
        elif message.type == _Message.READY:
            log.info("peer connected")

    def _run(self, key: tuple[str, str], transaction: Transaction) -> None:
        status, message, result = 200, "", b""
        try:
            result = self._chaincode(transaction)
        except ChaincodeError as error:
            status, message = error.status, str(error)
        except Exception as error:
            # A fault in one transaction must not stop the service for other federations.
            log.exception("chaincode failed", transaction=transaction.id)
            status, message = 500, f"the chaincode failed with {type(error).__name__}"
        self._running.pop(key, None)
        transaction.complete(status, message, result)


class _Service:
    def __init__(self, chaincode: Handler, package_id: str) -> None:
        self._chaincode = chaincode
        self._name = chaincode_pb2.ChaincodeID(name=package_id).SerializeToString()

    def Connect(self, incoming: Iterator[Any], _: grpc.ServicerContext) -> Iterator[Any]:
        stream = _PeerStream(self._chaincode)
        threading.Thread(target=stream.read, args=(incoming,), daemon=True).start()
        yield _Message(type=_Message.REGISTER, payload=self._name)
        yield from iter(stream.outgoing.get, None)


def start_server(
    chaincode: Handler, package_id: str, address: str, credentials: grpc.ServerCredentials
) -> grpc.Server:
    server = grpc.server(
        ThreadPoolExecutor(_MAX_PEERS),
        options=[
            *MESSAGE_LIMITS,
            # With gRPC's default, a second server on the port would quietly share its calls.
            ("grpc.so_reuseport", 0),
            # A peer pings an idle stream once a minute, and gRPC's default hangs up on that.
            ("grpc.http2.min_ping_interval_without_data_ms", 30_000),
            ("grpc.keepalive_permit_without_calls", 1),
        ],
        maximum_concurrent_rpcs=_MAX_PEERS,
    )
    chaincode_shim_pb2_grpc.add_ChaincodeServicer_to_server(_Service(chaincode, package_id), server)
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise InputError(
            f"cannot listen on {address}: it is taken or malformed, "
            "or the TLS key does not belong to the certificate"
        ) from error
    server.start()
    return server
