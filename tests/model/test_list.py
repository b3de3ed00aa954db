"""The README and the manual name just the families that open."""

import re

import numpy as np
from support import packing
from support.program import ROOT, snug


def table_of(heading):
    """Each row's model types and models, from the first table below a heading of the manual."""
    section = (ROOT / "docs/reference/models.md").read_text().split(f"{heading}\n")[1]
    head, _, *rows = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()
    column = [cell.strip() for cell in head.split("|")].index("Models")
    cells = [row.split("|") for row in rows]
    return [(re.findall("`(.+?)`", row[1]), row[column].strip().split(", ")) for row in cells]


def names_in(table, part):
    return {name for row in table for name in row[part]}


def readme_list(opening):
    readme = " ".join((ROOT / "README.md").read_text().split())
    *names, last = re.search(rf"{opening} include (.*?)\. ", readme)[1].split(", ")
    return {*names, *last.rsplit(" and ", 1)}


def verdict(folder, model_type):
    """With a family's default settings and no weights of its own."""
    packing.write_folder(folder, {"model_type": model_type}, {"x": np.float32([0])})
    return snug("inspect", folder, status=4).stderr


def test_the_readme_names_families_from_the_manual():
    assert readme_list("that run") <= names_in(table_of("# Models"), 1)
    assert readme_list("that are refused") <= names_in(table_of("## Relatives that do not run"), 1)


def test_the_manual_lists_every_architecture_that_opens(tmp_path):
    listed = names_in(table_of("# Models"), 0)
    for model_type in listed:
        assert re.search(r"tensor \S+ is missing", verdict(tmp_path, model_type)), model_type
    known = verdict(tmp_path, "unknown").split("the supported ones are ")[1]
    assert set(known.strip().split(", ")) <= listed | {"bamboo"}


def test_the_manuals_refused_relatives_are_refused(tmp_path):
    for model_type in names_in(table_of("## Relatives that do not run"), 0):
        assert f'"{model_type}" is not supported' in verdict(tmp_path, model_type)
