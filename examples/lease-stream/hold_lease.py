#!/usr/bin/env python3
"""Holds the lease of an existing PeerEndpoint on a stream, and releases it at SIGINT or SIGTERM.

    peer-apiserver issue peer web-1 --output web-1.kubeconfig
    ./hold_lease.py web-1.kubeconfig web-1

docs/lease-streams.md has the protocol. To stay short, this client uses one server and waits for each answer.
It needs websocket-client and PyYAML, which on Debian are python3-websocket and python3-yaml.
"""

import base64
import json
import random
import secrets
import signal
import ssl
import sys
import tempfile
import threading
import urllib.error
import urllib.request

import websocket
import yaml

GROUP = "peering.peer-apiserver.io"
TIMEOUT_SECONDS = 10


class Refused(Exception):
    """A Kubernetes Status from the server."""

    def __init__(self, status):
        super().__init__(status["message"])
        self.causes = [cause.get("reason") for cause in status.get("details", {}).get("causes", [])]


def load_kubeconfig(path):
    """Returns the server, namespace and TLS context of a file from "peer-apiserver issue"."""
    with open(path) as file:
        config = yaml.safe_load(file)
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
    # Python loads a key only from a file.
    with tempfile.NamedTemporaryFile() as pem:
        pem.write(base64.b64decode(user["client-certificate-data"]) + base64.b64decode(user["client-key-data"]))
        pem.flush()
        tls.load_cert_chain(pem.name)
    return cluster["server"], config["contexts"][0]["context"].get("namespace", "default"), tls


class Holder:
    def __init__(self, kubeconfig, name):
        server, namespace, self.tls = load_kubeconfig(kubeconfig)
        self.url = f"{server}/apis/{GROUP}/v1alpha1/namespaces/{namespace}/peerendpoints/{name}"
        self.beat = {"holder": secrets.token_hex(16), "state": "Ready", "sequence": 1, "takeOver": True}
        self.duration = 2
        self.offered = False
        self.stream = None

    def renew(self):
        if self.stream:
            self.stream.send_binary(b"")
            self.read_answer()
        else:
            self.heartbeat()

    def release(self):
        self.beat.update(state="Released", sequence=self.beat["sequence"] + 1)
        self.heartbeat()

    def heartbeat(self):
        if self.offered and not self.stream:
            self.open_stream()
        if self.stream:
            self.stream.send(json.dumps(self.beat))
            self.read_answer()
        else:
            self.post()

    def post(self):
        lease = {"apiVersion": f"{GROUP}/v1alpha1", "kind": "PeerLease", "spec": self.beat}
        request = urllib.request.Request(f"{self.url}/lease", json.dumps(lease).encode(), {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, context=self.tls, timeout=TIMEOUT_SECONDS) as response:
                self.accepted(json.load(response))
        except urllib.error.HTTPError as error:
            if error.headers.get_content_type() != "application/json":
                raise
            raise Refused(json.load(error)) from None

    def open_stream(self):
        url = self.url.replace("https://", "wss://", 1) + "/stream"
        try:
            self.stream = websocket.create_connection(
                url, TIMEOUT_SECONDS, subprotocols=[f"v1.lease.{GROUP}"], sslopt={"context": self.tls}, suppress_origin=True
            )
            print("opened a stream", flush=True)
        except websocket.WebSocketBadStatusException:
            self.offered = False

    def read_answer(self):
        kind, message = self.stream.recv_data()
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise ConnectionError("the server closed the stream")
        if kind == websocket.ABNF.OPCODE_TEXT:
            answer = json.loads(message)
            if "error" in answer:
                raise Refused(answer["error"])
            self.accepted(answer["lease"])

    def accepted(self, lease):
        # Otherwise a reconnection would take the lease back from a successor.
        self.beat["takeOver"] = False
        self.duration = lease["status"]["durationSeconds"]
        self.offered = lease["status"].get("streamOffered", False)

    def drop_stream(self):
        if self.stream:
            self.stream.shutdown()
        self.stream = None


def main(kubeconfig, name):
    stopping = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stopping.set())

    holder, pause = Holder(kubeconfig, name), 0
    while not stopping.wait(pause):
        try:
            holder.renew()
            pause = holder.duration / 3
        except (Refused, OSError, websocket.WebSocketException) as error:
            if isinstance(error, Refused) and "LeaseHeld" in error.causes:
                sys.exit(f"another process has the lease: {error}")
            print(f"trying again: {error}", file=sys.stderr)
            holder.drop_stream()
            pause = random.uniform(0, holder.duration / 2)
    holder.release()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
