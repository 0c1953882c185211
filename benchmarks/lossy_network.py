"""Hosts in network namespaces, joined by a switch that delays, loses and partitions IP packets.

The switch is this process, on TUN devices, so it works where the kernel has no netem. It needs
root and iproute2. The namespaces have no route to anything but one another.
"""

import contextlib
import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_MTU = 1500


class Network:
    def __init__(self, addresses: dict[str, str], delay_s: float, loss: float) -> None:
        self.addresses = addresses
        self.cut_off: set[str] = set()
        self.carried = self.lost = 0
        self._delay_s = delay_s
        self._loss = loss
        self._hosts: dict[int, str] = {}

    def namespace(self, host: str) -> str:
        return f"dppfl-{os.getpid()}-{host}"

    def command(self, host: str, *arguments: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace(host), *arguments]

    @contextlib.contextmanager
    def running(self) -> Iterator["Network"]:
        with contextlib.ExitStack() as stack:
            for host in self.addresses:
                self._add_host(host, stack)
            stop = threading.Event()
            switch = threading.Thread(target=self._switch, args=(stop,))
            switch.start()
            stack.callback(switch.join)
            stack.callback(stop.set)
            yield self

    def _add_host(self, host: str, stack: contextlib.ExitStack) -> None:
        namespace = self.namespace(host)
        _ip("netns", "add", namespace)
        stack.callback(_ip, "netns", "delete", namespace)
        device = f"dppfl{os.getpid()}"
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        stack.callback(os.close, descriptor)
        request = struct.pack("16sH", device.encode(), _IFF_TUN | _IFF_NO_PI)
        fcntl.ioctl(descriptor, _TUNSETIFF, request)
        self._hosts[descriptor] = host
        _ip("link", "set", device, "netns", namespace)
        _ip("-n", namespace, "address", "add", f"{self.addresses[host]}/24", "dev", device)
        _ip("-n", namespace, "link", "set", device, "up", "mtu", str(_MTU), "txqueuelen", "10000")
        _ip("-n", namespace, "link", "set", "lo", "up")

    def _switch(self, stop: threading.Event) -> None:
        ports = {socket.inet_aton(self.addresses[host]): port for port, host in self._hosts.items()}
        chance = random.Random(0)
        under_way: deque[tuple[float, int, bytes]] = deque()
        while not stop.is_set():
            wait_s = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
            for source in select.select(list(self._hosts), [], [], wait_s)[0]:
                packet = os.read(source, _MTU)
                target = ports.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if target is None or self.cut_off & {self._hosts[source], self._hosts[target]}:
                    continue
                if chance.random() < self._loss:
                    self.lost += 1
                else:
                    under_way.append((time.monotonic() + self._delay_s, target, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                _, target, packet = under_way.popleft()
                os.write(target, packet)
                self.carried += 1


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)
