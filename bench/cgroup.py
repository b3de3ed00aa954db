"""A memory cap for child processes: a cgroup nested in this process's own, removed afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath


def own_group(memberships: str, mounts: str) -> tuple[Path, int]:
    """This process's memory cgroup and its version, from /proc/self/cgroup and mountinfo."""
    paths = {}
    for line in memberships.splitlines():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            paths[1] = PurePosixPath(name)
        elif not controllers:
            paths[2] = PurePosixPath(name)
    for version, path in sorted(paths.items()):
        for line in mounts.splitlines():
            mount, _, source = line.partition(" - ")
            root, folder = mount.split()[3:5]
            kind, *_, options = source.split()
            has_memory = kind == "cgroup" and "memory" in options.split(",")
            if (has_memory if version == 1 else kind == "cgroup2") and path.is_relative_to(root):
                return Path(folder) / path.relative_to(root), version
    raise OSError("no memory cgroup is mounted")


@contextmanager
def child_group(parent: Path, name: str) -> Iterator[Path]:
    group = parent / f"{name}-{os.getpid()}"
    group.mkdir()
    try:
        yield group
    finally:
        group.rmdir()


def delegate_memory(parent: Path, cleanup: ExitStack) -> None:
    """Version 2 gives children a controller only while the parent itself holds no process."""
    control = parent / "cgroup.subtree_control"
    if "memory" in control.read_text().split():
        return
    aside = cleanup.enter_context(child_group(parent, "snug-compare"))
    (aside / "cgroup.procs").write_text(str(os.getpid()))
    cleanup.callback((parent / "cgroup.procs").write_text, str(os.getpid()))
    control.write_text("+memory")
    cleanup.callback(control.write_text, "-memory")


def set_cap(group: Path, version: int, cap_bytes: int) -> None:
    """Swap is ruled out too, where the kernel accounts for it."""
    if version == 1:
        limit, swap, swap_value = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", cap_bytes
    else:
        limit, swap, swap_value = "memory.max", "memory.swap.max", 0
    (group / limit).write_text(str(cap_bytes))
    if (group / swap).exists():
        (group / swap).write_text(str(swap_value))


@contextmanager
def nested_groups(*caps: int) -> Iterator[Path]:
    """Yields the innermost of new groups with these caps in bytes, the outermost first."""
    proc = Path("/proc/self")
    group, version = own_group((proc / "cgroup").read_text(), (proc / "mountinfo").read_text())
    with ExitStack() as cleanup:
        for depth, cap_bytes in enumerate(caps):
            if version == 2 and depth == 0:
                delegate_memory(group, cleanup)
            elif version == 2:
                (group / "cgroup.subtree_control").write_text("+memory")
            group = cleanup.enter_context(child_group(group, "snug-cap"))
            set_cap(group, version, cap_bytes)
        yield group


def entering(group: Path) -> list[str]:
    """The words to put before a command so that it runs in the group."""
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]


@contextmanager
def memory_cap(cap_bytes: int) -> Iterator[list[str]]:
    """Yields the words to put before a command so that it runs under the cap; 0 is no cap."""
    if not cap_bytes:
        yield []
        return
    with ExitStack() as cleanup:
        try:
            group = cleanup.enter_context(nested_groups(cap_bytes))
        except OSError as cause:
            raise SystemExit(
                f"cannot create a cgroup: {cause}. Run as root, and with cgroup v2 in a group of "
                "its own: systemd-run --scope -p Delegate=yes bench/compare.py ..."
            ) from cause
        yield entering(group)


def drop_page_cache(path: Path) -> None:
    """Pages cached earlier are charged to another group, and would escape the cap."""
    for each in filter(Path.is_file, [path, *path.glob("*")]):
        with each.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
