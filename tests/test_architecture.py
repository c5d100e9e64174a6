"""What docs/architecture.md says of the package's shape."""

import ast
import re
import tomllib

from runs import ROOT

PACKAGE = ROOT / "vlm_hf"
OWN_PLACES = {"families", "sources", "sample", "assemble", "grounded"}  # the last two build from particular classes
LAYERS = [
    "errors urls hub files own_files cache private record config tasks",
    "sources sample",
    "yaml_files settings console",
    *[
        "media",
        "families",
        "modeling",
        "data",
        "batching",
        "inference",
        "objectives",
        "evaluation",
        "prediction",
        "reports",
        "export",
        "training",
        "planning",
    ],
    "api",
    "cli",
    "__init__ __main__",
]


def modules():
    """Each file, the top-level module or package that it is in, and its syntax tree."""
    for path in PACKAGE.rglob("*.py"):
        yield path, path.relative_to(PACKAGE).parts[0].removesuffix(".py"), ast.parse(path.read_text("utf-8"))


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_go_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for path, own, tree in modules():
        for other in (name[1] for name in imported(tree) if name[0] == "vlm_hf"):
            assert level[other] <= level[own], f"{path} imports {other}"
            assert (own, other) != ("families", "sources")


def test_the_page_lists_the_layers_in_their_order():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("| package |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]
    assert [" ".join(row) for row in rows] == LAYERS[:-1]


def test_nothing_below_the_command_line_ends_the_process():
    for path, own, tree in modules():
        names = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)}
        assert own in ("cli", "settings", "console") or not names & {"SystemExit", "sys.exit", "exit"}, path


def test_shared_code_names_no_family_and_no_format():
    named = re.compile("llava|ovis|smolvlm|idefics|qwen|blip|gemma|internvl|oasst|flickr|mapillary|ade20k", re.I)
    for path in PACKAGE.rglob("*.py"):
        if OWN_PLACES & set(path.relative_to(PACKAGE).parts) or path == PACKAGE / "export/embeddings.py":
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Name | ast.Attribute | ast.ImportFrom | ast.Compare):
                assert not named.search(ast.unparse(node)), f"{path}, line {node.lineno}"


def test_a_wheel_holds_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("*.py")}
    assert found <= set(listed)
