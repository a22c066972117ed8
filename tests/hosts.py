"""Hosts for Ray tests: network namespaces that lead nowhere but to each other.

`lone_host` has only loopback. `two_hosts` is a running Ray cluster: Ray talks over one veth pair, and
tensors go over another. Its second host claims GPUs that it doesn't have. A test module imports
the fixture that it wants.
"""

import gc
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_OFFLINE": "1",
}
CPUS = 2  # that each of the two hosts offers
GPUS = "5,7"  # that the second one claims


class Host:
    """`private` is a folder that every host has for itself, at one path."""

    def __init__(self, home, namespace_pid):
        self.private, self._pid = home / "private", namespace_pid
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        self.environment |= {**SWITCHES, "HOME": str(home), "TMPDIR": str(home)}

    def command(self, *argv):
        return ["nsenter", f"--target={self._pid}", "--net", "--mount", f"--wd={ROOT}", *map(str, argv)]

    def popen(self, *argv, **options):
        """Starts a program on this host. It is ended with the host at the latest."""
        return subprocess.Popen(self.command(*argv), env=self.environment, **options)

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True, capture_output=True)

    def processes(self):
        """All that run on this host."""
        ours, found = os.readlink(f"/proc/{self._pid}/ns/net"), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self._pid and os.readlink(f"/proc/{process.pid}/ns/net") == ours:
                    found.append(process)
        return found

    def end_processes(self):
        while left := self.processes():
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)


class Controller:
    """A Python process on a host, which runs the functions that it is sent."""

    def __init__(self, host):
        self._channel, theirs = Pipe()
        with theirs:
            boot = f"from tests.hosts import serve; serve({theirs.fileno()})"
            self.process = host.popen(sys.executable, "-c", boot, pass_fds=[theirs.fileno()])

    def run(self, fn, *args):
        from syncline.cluster.pickling import dumps  # and with it torch, which Slurm's stand-ins do without

        self._channel.send_bytes(dumps((fn, args)))
        assert self._channel.poll(600), f"{fn.__name__} hangs"
        result, failure = pickle.loads(self._channel.recv_bytes())
        assert failure is None, failure
        return result

    def close(self):
        self.process.kill()
        self.process.wait()
        self._channel.close()


def serve(fd):
    channel = Connection(fd)
    while True:
        gc.disable()  # unpickling imports torch, whose objects a collection would only go through in vain
        fn, args = pickle.loads(channel.recv_bytes())
        gc.freeze()
        gc.enable()
        try:
            answer = pickle.dumps((fn(*args), None))  # `send` would share a tensor's memory, and not copy it
        except BaseException:
            answer = pickle.dumps((None, traceback.format_exc()))
        channel.send_bytes(answer)


class TwoHosts:
    address = "10.77.0.1:6379"  # for cluster.address, in a run that starts on `head`

    def __init__(self, head, other):
        self.head, self.other = head, other

    @contextmanager
    def cut(self, link):
        """Drops all packets on the link `control` or `tensors`, with no error to either end."""
        try:
            self._set_neighbours(link, "replace {} lladdr 02:00:00:00:00:99 nud permanent")
            yield
        finally:
            self._set_neighbours(link, "del {}")

    def _set_neighbours(self, link, change):
        for host, peer in ((self.head, 2), (self.other, 1)):
            address = f"10.77.{int(link == 'tensors')}.{peer}"
            host.shell(f"ip neigh {change.format(address)} dev {link}")

    def connect(self):
        token = secrets.token_hex(32)
        for link in ("control", "tensors"):
            self.head.shell(f"ip link add {link} type veth peer name {link} netns {self.other._pid}")
        for number, host in enumerate((self.head, self.other), 1):
            host.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": "tensors"}
            host.environment |= {"RAY_AUTH_TOKEN": token, "RAY_enable_worker_prestart": "0"}
            for net, link in enumerate(("control", "tensors")):
                host.shell(f"ip address add 10.77.{net}.{number}/24 dev {link}; ip link set {link} up")
            # Ray learns its address from the route to this one. Here that route ends on the host itself.
            host.shell(f"ip route add local 8.8.8.8 dev lo src 10.77.0.{number}")

    def start_head(self):
        self._start_ray(self.head, 1, "--head", "--include-dashboard=false", "--no-monitor", "--num-gpus=0")

    def start_other(self):
        switch = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
        self.other.environment |= {"CUDA_VISIBLE_DEVICES": GPUS, switch: "1"}
        self._start_ray(self.other, 2, f"--address={self.address}", "--num-gpus=2")

    def _start_ray(self, host, number, *role):
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
        ray += [f"--num-cpus={CPUS}", "--object-store-memory=100000000", "--include-log-monitor=false"]
        with tempfile.TemporaryFile("w+") as log:
            started = host.popen(*ray, *role, f"--node-ip-address=10.77.0.{number}", stdout=log, stderr=log)
            failed = started.wait(300)
            log.seek(0)
            assert not failed, log.read()


@contextmanager
def _home():
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    with tempfile.TemporaryDirectory(prefix="h", dir="/tmp") as folder:  # short, for Ray's socket paths
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        (home / "nsswitch.conf").write_text("hosts: files\n")  # no DNS
        (home / "private").mkdir()
        yield home


@contextmanager
def _host(home):
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    script = (
        f"ip link set lo up; mount --bind {home}/nsswitch.conf /etc/nsswitch.conf; "
        f"mount -t tmpfs none {home}/private; echo ready; exec cat"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "--net", "--mount", "sh", "-ec", script], text=True, **pipes) as holder:
        if (said := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"can't make a network namespace: {said}")
        host = Host(home, holder.pid)
        try:
            yield host
        finally:
            host.end_processes()


@pytest.fixture(scope="module")
def lone_host():
    with _home() as home, _host(home) as host:
        yield host


@contextmanager
def linked_hosts():
    """Two hosts on which nothing runs yet."""
    with ExitStack() as stack:
        home = stack.enter_context(_home())
        hosts = TwoHosts(stack.enter_context(_host(home)), stack.enter_context(_host(home)))
        try:
            hosts.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"can't join two network namespaces: {error.stderr.decode().strip()}")
        yield hosts


@pytest.fixture(scope="module")
def two_hosts():
    with linked_hosts() as hosts:
        hosts.start_head()
        hosts.start_other()
        yield hosts
