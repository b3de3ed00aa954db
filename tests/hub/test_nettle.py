"""Snug compiled against the signatures of Nettle 4, whose digest functions take no length."""

import hashlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support.mock_hub import files_under
from support.program import BUILD, ROOT

# Nettle 4's declarations of what Snug uses, as wrappers around the Nettle 3 that is installed.
HEADERS = {
    "version.h": "#define NETTLE_VERSION_MAJOR 4",
    "sha1.h": "#include_next <nettle/sha1.h>\nWHOLE_DIGEST(sha1, SHA1)\n#undef sha1_digest"
    "\n#define sha1_digest whole_sha1",
    "sha2.h": "#include_next <nettle/sha2.h>\nWHOLE_DIGEST(sha256, SHA256)\n#undef sha256_digest"
    "\n#define sha256_digest whole_sha256",
    "nettle-meta.h": """
        #include <nettle/sha1.h>
        #include <nettle/sha2.h>
        struct nettle_hash {
            const char *name;
            unsigned digest_size;
            nettle_hash_init_func *init;
            nettle_hash_update_func *update;
            void (*digest)(void *ctx, uint8_t *dst);
        };
        #define DESCRIBE(name, NAME) static const struct nettle_hash nettle_##name = { \\
            #name, NAME##_DIGEST_SIZE, (nettle_hash_init_func *)name##_init, \\
            (nettle_hash_update_func *)name##_update, whole_##name};
        DESCRIBE(sha1, SHA1)
        DESCRIBE(sha256, SHA256)
    """,
}
PRELUDE = """
#pragma once
#pragma GCC system_header
#define WHOLE_DIGEST(name, NAME) static inline void whole_##name(void *ctx, uint8_t *dst) { \\
    nettle_##name##_digest(ctx, NAME##_DIGEST_SIZE, dst); }
"""
FINGERPRINT = """
#include "format/fingerprint.h"
#include <stdio.h>
int main(void) {
    Checkpoint source = {.tensors = &(Tensor){"name", .bytes = 0}, .tensor_count = 1,
                         .files = &(File *){&(File){.handle = OS_NO_FILE}}, .file_count = 1};
    Fingerprint taken;
    return fingerprint_take(&source, false, &taken, NULL) != SNUG_OK ||
           fwrite(&taken.tensors, sizeof taken.tensors, 1, stdout) != 1;
}
"""


def package(*flags):
    return subprocess.check_output(["pkg-config", *flags], text=True).split()


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    """Compiles every source that hashes, and then links programs with the library's share."""
    folder = tmp_path_factory.mktemp("nettle4")
    if package("--modversion", "nettle")[0].startswith("3."):
        (folder / "nettle").mkdir()
        for name, text in HEADERS.items():
            (folder / "nettle" / name).write_text(f"{PRELUDE}{text}\n")
    objects = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.is_file() and re.search("<nettle/|base/hash.h", source.read_text()):
            compiler, *flags = shlex.split(entry["command"].split(" -o ")[0])
            command = [compiler, f"-I{folder}", *flags, "-O0"]
            output = folder / f"{source.parent.name}-{source.stem}.o"
            subprocess.run([*command, "-c", source, "-o", output], check=True)
            if "snug_objects" in entry["command"]:
                objects.append(output)
                library_command = command

    def make(source):
        program = folder / source.stem
        libraries = package("--libs", "nettle", "yajl", "libpcre2-8", "libutf8proc")
        inputs = [source, *objects, BUILD / "libsnug.a", *libraries, "-lm", "-ldl", "-pthread"]
        subprocess.run([*library_command, *inputs, "-o", program], check=True)
        return program

    return make


def test_a_download_passes_both_kinds_of_hash(link, user):
    files = {"config.json": b"{}", "model.safetensors": b"weights"}
    user.hub.publish("org/m", files)
    found = subprocess.check_output([link(ROOT / "tests/probes/locate.c"), "latest", "org/m"])
    assert files_under(Path(found.decode())) == files


def test_a_fingerprint_is_the_start_of_a_sha256(link, tmp_path):
    (tmp_path / "fingerprint.c").write_text(FINGERPRINT)
    expected = hashlib.sha256(b"name\0" + bytes(4)).digest()[:8]  # its type is 0
    assert subprocess.check_output([link(tmp_path / "fingerprint.c")]) == expected
