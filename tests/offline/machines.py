"""A second machine: a network namespace that is joined to this one by a virtual cable. Neither has a route out."""

import contextlib
import os
import subprocess

import psutil

HERE, THERE = "10.0.0.1", "10.0.0.2"
DEVICE = "cable"
"""The name of the cable's end on both machines."""


@contextlib.contextmanager
def second_machine():
    """The words that run a command there."""
    assert subprocess.check_output(["ip", "route", "show", "default"]) == b""
    hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # The namespace lasts until its input ends.
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        subprocess.check_call(f"ip link add {DEVICE} type veth peer name {DEVICE} netns {holder.pid}".split())
        for where, address in (([], HERE), (there, THERE)):
            for order in (f"address add {address}/24 dev {DEVICE}", f"link set {DEVICE} up", "link set lo up"):
                subprocess.check_call([*where, "ip", *order.split()])
        yield there


def variables(**more):
    """The machines have no names, so gloo is told which device to use."""
    return os.environ | {"GLOO_SOCKET_IFNAME": DEVICE} | more


def bytes_received():
    """From the second machine."""
    return psutil.net_io_counters(pernic=True)[DEVICE].bytes_recv
