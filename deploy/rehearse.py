"""Runs the commands that deploy/ holds, each under what can be copied here of its restrictions.

Start it with deploy/check. Every process has a user that is not root, no capabilities,
no_new_privs, a read-only root and namespaces of its own. The units' commands also get their system
call and address family filters. Each kind of deployment then takes part in a study.
"""

import contextlib
import errno
import functools
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyseccomp as seccomp
import yaml

HERE = Path(__file__).resolve().parent
DOCKERFILE = (HERE / "Dockerfile").read_text().replace("\\\n", "")
STATE = "/var/lib/datasite"
STUDY = """
import researcher
from datasite import Contribution

def fit(data):
    import torch
    model = torch.nn.Linear(1, 1)
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.tensor(data[["age"]].values).float()).sum().backward()
    optimiser.step()
    return Contribution(mean=data["age"].mean(), weight=len(data))

print(researcher.connect().submit(fit, dataset="heart", purpose="A rehearsal").id)
"""


def read_output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass
class Container:
    """One container or service. Its state is a local directory."""

    name: str
    state: Path
    command: list[str]
    environment: dict[str, str]
    probe: list[str] = field(default_factory=lambda: ["datasite", "status"])
    system_calls: bytes = b""

    def start(self, *command: str, **options: object) -> subprocess.Popen[str]:
        self.state.mkdir(exist_ok=True)
        arguments = f"""
            --unshare-user --uid 10001 --gid 10001 --cap-drop ALL --disable-userns --unshare-pid
            --unshare-ipc --unshare-uts --die-with-parent --ro-bind / / --proc /proc --dev /dev
            --tmpfs /tmp --tmpfs /var/lib --bind {self.state} {STATE} --remount-ro /var/lib
            --tmpfs /opt --ro-bind {sys.prefix} /opt/datasite --remount-ro /opt
            --ro-bind {self.state.parent}/hosts /etc/hosts --chdir {STATE}
        """
        with tempfile.TemporaryFile(buffering=0) as program:
            program.write(self.system_calls)
            program.seek(0)
            arguments += f" --seccomp {program.fileno()}" if self.system_calls else ""
            return subprocess.Popen(
                [shutil.which("bwrap"), *arguments.split(), *command],
                env={"HOME": STATE, **self.environment},
                pass_fds=[program.fileno()],
                text=True,
                **options,
            )

    def run(self, *command: str) -> str:
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output_text, error_text = process.communicate()
        if process.returncode:
            raise RuntimeError(f"{self.name}: {shlex.join(command)}\n{output_text}{error_text}")
        return output_text.strip()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with self.start(*self.command) as process:
            try:
                deadline = time.monotonic() + 120
                while True:
                    try:
                        self.run(*self.probe)
                        break
                    except RuntimeError:
                        if process.poll() is not None or time.monotonic() > deadline:
                            raise
                        time.sleep(1)
                yield
            finally:
                process.kill()


def get_image_environment() -> dict[str, str]:
    settings = re.findall(r"(?m)^ENV (.*)", DOCKERFILE)[-1]
    path = f"{HERE}:/usr/bin:/bin"  # this directory replaces the image's copy of datasite-start
    return dict(pair.split("=") for pair in settings.replace("$PATH", path).split())


def load_compose(directory: Path) -> dict[str, Container]:
    flags = ["--profile", "researcher", "config", "--format", "json"]
    services = json.loads(read_output("docker-compose", "-f", HERE / "compose.yaml", *flags))[
        "services"
    ]
    image_probe = json.loads(re.findall(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[0])
    containers = {}
    for name, service in services.items():
        probe = service.get("healthcheck", {}).get("test", [])[1:] or image_probe
        containers[name] = Container(
            name, directory / name, service["command"], get_image_environment(), probe
        )
    return containers


def load_pod(directory: Path, name: str, route: str) -> Container:
    rendered = read_output(
        "helm", "template", name, HERE / "helm/datasite", "--set", f"image=x,{route}"
    )
    [site] = [part for part in yaml.safe_load_all(rendered) if part["kind"] == "StatefulSet"]
    [container] = site["spec"]["template"]["spec"]["containers"]
    environment = get_image_environment() | {one["name"]: one["value"] for one in container["env"]}
    probe = container["livenessProbe"]["exec"]["command"]
    return Container(name, directory / name, container["command"], environment, probe)


def load_unit(directory: Path, file: str, instance: str = "") -> Container:
    text = (HERE / "systemd" / file).read_text().replace("%i", instance)

    def values(key: str) -> list[str]:
        return re.findall(rf"(?m)^{key}=(.*)", text)

    allowed: set[str] = set()
    for line in values("SystemCallFilter"):
        named = {call for name in line.lstrip("~").split() for call in expand_syscall_group(name)}
        allowed = allowed - named if line.startswith("~") else allowed | named
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    for call in allowed - {"socket", "clone3"}:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, call) >= 0:
            rules.add_rule(seccomp.ALLOW, call)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")  # as RestrictNamespaces does
    for family in values("RestrictAddressFamilies")[0].split():
        rules.add_rule(seccomp.ALLOW, "socket", seccomp.Arg(0, seccomp.EQ, getattr(socket, family)))
    with tempfile.TemporaryFile() as program:
        rules.export_bpf(program)
        program.seek(0)
        system_calls = program.read()
    environment = dict(pair.split("=") for pair in values("Environment"))
    environment["PATH"] = "/opt/datasite/bin:/usr/bin:/bin"
    command = shlex.split(values("ExecStart")[0])
    return Container(file, directory / file, command, environment, system_calls=system_calls)


@functools.cache
def expand_syscall_group(name: str) -> frozenset[str]:
    if not name.startswith("@"):
        return frozenset([name])
    members = re.findall(
        r"(?m)^ +([@\w-]+)$", read_output("systemd-analyze", "syscall-filter", name)
    )
    return frozenset().union(*map(expand_syscall_group, members))


def run_study(relay: Container, sites: list[Container], researcher: Container) -> None:
    with contextlib.ExitStack() as running:
        for container in (relay, *sites):
            running.enter_context(container.serving())
        cards = {site.name: site.run("datasite", "card") for site in sites}
        for number, site in enumerate(sites):
            ages = (str(age + 10 * number) for age in range(40, 61))
            (site.state / "heart.csv").write_text("\n".join(["age", *ages]))
            site.run("datasite", "data", "add", "heart", "heart.csv", "--yes")
            site.run("datasite", "peers", "add", *(c for n, c in cards.items() if n != site.name))
        invites = [site.run("datasite", "invite", "ada") for site in sites]
        researcher.run("researcher", "join", *invites)
        (researcher.state / "study.py").write_text(STUDY)
        request = researcher.run("python", "study.py")
        for site in sites:
            site.run("datasite", "requests", "approve", request, "--yes")
        program = f"import researcher; print(researcher.connect().study({request!r}).round().mean)"
        mean = researcher.run("python", "-c", program)
        assert float(mean) == 60, mean
        print(f"A study over {', '.join(cards)} gave the right mean.\n{sites[0].name}:")
        print(sites[0].run("datasite", "doctor"), flush=True)
        sites[0].run("datasite", "backup", "site.zip")
        sites[0].run("datasite", "restore", "site.zip", "--home", "restored")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "hosts").write_text("127.0.0.1 localhost relay site\n")
        containers = load_compose(directory)
        relay, researcher = containers.pop("relay"), containers.pop("researcher")
        run_study(relay, list(containers.values()), researcher)

        relay_unit = load_unit(directory, "datasite-relay@.service", "relay:7444")
        relay_unit.probe = relay.probe
        site_unit = load_unit(directory, "datasite.service")
        site_unit.run("datasite", "init", "unit", "--relay", "relay:7444")
        pods = [
            load_pod(directory, "open-pod", "site.address=site:7443"),
            load_pod(directory, "relayed-pod", "site.relay=relay:7444"),
        ]
        run_study(relay_unit, [site_unit, *pods], replace(researcher, state=directory / "second"))


if __name__ == "__main__":
    main()
