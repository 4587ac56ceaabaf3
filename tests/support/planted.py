"""Adds a peer for the length of a test."""

from benchmarks.harness import kernels, peers


def plant_peer(monkeypatch, name, function):
    monkeypatch.setattr(peers, name, function, raising=False)
    monkeypatch.setitem(kernels.PEERS, name, kernels.Peer(name, "", f"peers:{name}", f"peers:{name}"))
